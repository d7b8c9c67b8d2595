"""The square linear case: least squares, ICA, then the sparse factorisation."""
