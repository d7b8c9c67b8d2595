"""The dictionary, the relations and the loss. Nothing here reads or writes a file."""
