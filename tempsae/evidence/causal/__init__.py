"""Causal tests of delayed edges: choose trials, run their arms through the model, and judge the differences."""
