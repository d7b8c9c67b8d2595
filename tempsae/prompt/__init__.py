"""One prompt's graph, for `trace`."""
