"""A run's folder: its manifest, its codes and its saved results."""
