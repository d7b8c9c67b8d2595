"""The compiled CPU kernels and the dense product, each beside its plain twin."""
