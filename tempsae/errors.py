"""The failures that tempsae expects. Each message names the cause and the remedy."""


class TempsaeError(Exception):
    """The work failed although the request was sound. The command line exits with 1."""


class InputError(TempsaeError, ValueError):
    """The request or its input is at fault. The command line exits with 2."""
