"""Joint training, the refit and the square solver."""
