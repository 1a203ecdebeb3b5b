"""Training examples in tables of columns: CSV, TSV and Parquet."""
