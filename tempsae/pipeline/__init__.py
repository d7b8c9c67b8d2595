"""Recipes and sweeps."""
