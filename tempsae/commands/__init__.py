"""One file a command: its options, its result, and the steps between them."""
