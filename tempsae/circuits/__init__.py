"""Circuits: what each feature of an earlier block adds to one of a later block. `making.py` has the steps."""
