"""The language model: naming it, loading it, and reading or editing its activations."""
