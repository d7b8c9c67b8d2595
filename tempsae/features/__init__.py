"""Labels and passages for features."""
