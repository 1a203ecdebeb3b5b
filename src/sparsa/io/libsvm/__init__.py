"""LIBSVM files and their relatives: SVMlight, LETOR, libffm and those of extreme classification."""
