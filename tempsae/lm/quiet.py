"""Hugging Face's progress bars are off while tempsae loads something, and as the caller had them afterwards."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def no_bars() -> Iterator[None]:
    from huggingface_hub import utils as hub
    from transformers.utils import logging as transformers

    with ExitStack() as restore:
        if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:  # which overrules any call
            were_off = hub.are_progress_bars_disabled()
            restore.callback(hub.disable_progress_bars if were_off else hub.enable_progress_bars)
            if transformers.is_progress_bar_enabled():
                restore.callback(transformers.enable_progress_bar)
            transformers.disable_progress_bar()  # and the Hub's too
        yield
