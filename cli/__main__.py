"""The `tempsae` program, and `python -m tempsae_cli`, and so `torchrun -m tempsae_cli`."""

import atexit
import gc
import signal


def start() -> int:
    """Until `main` handles it, Ctrl-C simply ends the process: there is nothing to keep, and no traceback to show."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    atexit.register(gc.freeze)  # or Python would take over a second to collect all that the libraries hold

    from .main import main

    return main()


if __name__ == "__main__":
    raise SystemExit(start())
