"""Formats, atomic writes and versions."""
