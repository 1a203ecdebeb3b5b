"""Index expressions: what is computed, with no word on how."""
