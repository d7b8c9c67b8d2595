"""The dictionary, the relations, the loss and their kernels."""
