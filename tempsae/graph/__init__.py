"""Pooling, ranking and selecting edges. Nothing here reads or writes a file."""
