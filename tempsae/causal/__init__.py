"""Causal tests. `experiment.py` has the steps, and each way to edit a source is a `Method`."""
