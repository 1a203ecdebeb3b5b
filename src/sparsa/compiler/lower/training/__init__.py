"""The kernels of a row-sparse step: grouping lookups by row, catching rows up and updating them."""
