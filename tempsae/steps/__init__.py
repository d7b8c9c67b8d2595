"""`extract`, `train` and `info`: from a request to the parts that do the work."""
