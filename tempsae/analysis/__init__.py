"""Aggregate, probe, evaluate and intervene."""
