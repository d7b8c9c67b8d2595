"""One prompt's graph, for `trace`. Start in `tracing.py`."""
