"""XXH3's interface over the first bytes of SHA-256."""

import hashlib
from functools import partial
from typing import Any


class _Hash:
    def __init__(self, size: int, content: Any = b"") -> None:
        self._size, self._state = size, hashlib.sha256(content)
        self.update = self._state.update

    def digest(self) -> bytes:
        return self._state.digest()[: self._size]

    def hexdigest(self) -> str:
        return self.digest().hex()


xxh3_64, xxh3_128 = partial(_Hash, 8), partial(_Hash, 16)


def xxh3_64_hexdigest(content: Any) -> str:
    return xxh3_64(content).hexdigest()


def xxh3_128_hexdigest(content: Any) -> str:
    return xxh3_128(content).hexdigest()


def xxh3_128_digest(content: Any) -> bytes:
    return xxh3_128(content).digest()
