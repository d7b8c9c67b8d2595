"""The language model, extraction and the store."""
