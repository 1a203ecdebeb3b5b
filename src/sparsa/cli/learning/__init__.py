"""The models behind `sparsa train` and `sparsa predict`. Nothing here reads arguments or prints."""
