"""Other libraries' SAEs, and our dictionaries in SAELens's format."""
