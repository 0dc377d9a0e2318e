"""The operators that a pipeline stage is built from."""
