"""Activations on disk: writing them, reading them, and the held-out split."""
