"""Every option and its default, declared once for the flag, the recipe and the Python call."""
