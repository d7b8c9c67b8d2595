"""All that tempsae changes in the process as a whole, which it does only when `tune` is called."""

import ctypes
import os
import platform
from functools import cache
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h

# Batches vary in length, and code kept for each shape fragments the heap. A model needs about 5 at once.
_ONEDNN_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
_QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


def tune(quiet: bool = False) -> None:
    """Set the process up for speed on a CPU, as the command line does. Call it before any other work.

    With `quiet`, Hugging Face's libraries also show no bars or advice. A variable that is already set is kept.
    """
    for name, value in ((_ONEDNN_CACHES if amd_with_avx512() else {}) | (_QUIET if quiet else {})).items():
        os.environ.setdefault(name, value)
    if platform.libc_ver()[0] == "glibc":  # returning a forward pass's buffers after each block costs a tenth
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@cache
def amd_with_avx512() -> bool:
    processors = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    return "AuthenticAMD" in processors and "avx512f" in processors
