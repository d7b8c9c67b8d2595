"""Planted worlds and their scores."""
