"""The measured tables of docs/results.md, from any text."""
