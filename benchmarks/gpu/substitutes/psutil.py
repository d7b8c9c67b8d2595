"""The size of the machine's memory."""

import os
from types import SimpleNamespace


def virtual_memory() -> SimpleNamespace:
    page = os.sysconf("SC_PAGE_SIZE")
    return SimpleNamespace(total=page * os.sysconf("SC_PHYS_PAGES"), available=page * os.sysconf("SC_AVPHYS_PAGES"))
