"""Just enough of four plumbing libraries to run tempsae where they are missing.

They serve only this command's temporary files. With the real xxhash, those files would count as damaged.
"""

import sys
from importlib import import_module

SUBSTITUTES = {
    "xxhash": "SHA-256 from hashlib, which slows the reading and writing of files",
    "msgspec": "dataclasses, with no checks of types",
    "psutil": "os.sysconf",
} | ({"backports.zstd": "nothing, as no file here is compressed"} if sys.version_info < (3, 14) else {})


def install() -> dict[str, str]:
    """Stand in for each library that is missing. Returns their names, and what serves for them."""
    installed = {}
    for name, how in SUBSTITUTES.items():
        try:
            import_module(name)
        except ImportError:
            sys.modules[name] = module = import_module(f"{__name__}.{name.rpartition('.')[2]}")
            if parent := name.rpartition(".")[0]:
                setattr(sys.modules.setdefault(parent, type(sys)(parent)), name.rpartition(".")[2], module)
            installed[name] = how
    return installed
