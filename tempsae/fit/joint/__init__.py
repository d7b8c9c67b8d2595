"""Stage 1: the dictionary, by Adam on the joint objective."""
