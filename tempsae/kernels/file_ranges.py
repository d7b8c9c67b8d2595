"""Copying many ranges of files into memory, without Python's lock, so that several threads can read at once.

A range is a row (file, offset, address, bytes). Rows of one file lie together, and each file is opened once.
"""

import ctypes
import os
from collections.abc import Sequence

import numpy as np
from numba import types

from tempsae.kernels.threads import kernel

_open = types.ExternalFunction("open", types.intc(types.intp, types.intc))
_pread = types.ExternalFunction("pread", types.intp(types.intc, types.intp, types.intp, types.int64))
_close = types.ExternalFunction("close", types.intc(types.intc))
_FLAGS = np.intc(os.O_RDONLY | os.O_CLOEXEC)


def read_ranges(paths: Sequence[bytes], ranges: np.ndarray) -> None:
    """Raises OSError or EOFError for a range that cannot be read whole."""
    names = np.array([path + b"\0" for path in paths])
    done = _read(names.ctypes.data, names.itemsize, ranges)
    read_ranges_plain(paths, ranges[done:])  # which knows why a call failed


def read_ranges_plain(paths: Sequence[bytes], ranges: np.ndarray) -> None:
    for file, offset, address, size in ranges.tolist():
        with open(paths[file], "rb") as stream:
            stream.seek(offset)
            if stream.readinto((ctypes.c_char * size).from_address(address)) < size:
                raise EOFError(paths[file])


@kernel
def _read(names: int, name_bytes: int, ranges: np.ndarray) -> int:
    """Returns how many rows were read before the first that fell short."""
    handle, current, done = np.intc(-1), -1, 0
    for file, offset, address, size in ranges:
        if file != current:
            _close(handle)
            handle, current = _open(names + file * name_bytes, _FLAGS), file
        if _pread(handle, address, size, offset) != size:
            break
        done += 1
    _close(handle)
    return done
