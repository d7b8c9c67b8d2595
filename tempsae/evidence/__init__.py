"""What held-out text, controls and edits of the model say about a run and its edges."""
