"""Recipes and sweeps, which call the commands by name."""
