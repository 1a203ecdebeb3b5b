"""The passes that rewrite a Graph, in the order that `compiler/pipeline.py` gives."""
