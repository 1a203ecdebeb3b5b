"""The ways to write a result: dense, on a shared pattern, by appending, or through a workspace."""
