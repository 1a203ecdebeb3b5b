"""Programs in files: `sa.export`, `sa.load`, and libraries for C. `docs/exported-files.md` specifies the format."""
