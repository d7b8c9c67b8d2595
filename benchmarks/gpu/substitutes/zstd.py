"""tempsae names this exception whenever it reads text."""


class ZstdError(Exception):
    pass
