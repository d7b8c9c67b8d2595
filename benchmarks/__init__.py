"""Each stage beside its peer and its floor. Run `python -m benchmarks --help`."""
