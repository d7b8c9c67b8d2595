"""Stage 2: B and M, by a lasso on the frozen dictionary's codes."""
