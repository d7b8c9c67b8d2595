"""Data sets streamed through `datasets`, named hf:NAME[:CONFIG[:SPLIT]]."""

import os
import re
from collections.abc import Iterator
from typing import Any

from tempsae.errors import InputError, TempsaeError, redact
from tempsae.text import paths, records
from tempsae.text.plain import cut
from tempsae.text.resolved import Source

_TIMEOUT_SECONDS = 10


def open_hub(source: str, field: str) -> Source:
    parts = re.fullmatch(r"hf:(?!//)([^:]+)(?::([^:]*))?(?::([^:]*))?", source)
    if not parts:
        raise InputError("Name a Hub data set as hf:NAME, hf:NAME:CONFIG or hf:NAME:CONFIG:SPLIT.")
    name, config, split = parts[1], parts[2] or None, parts[3]
    if os.path.isdir(name):
        revision = None
        identity = {"name": f"hf:{os.path.basename(os.path.abspath(name))}"}
        identity |= paths.fingerprint(paths.expand(name))
    else:
        revision = _revision(name)
        identity = {"name": f"hf:{name}", "revision": revision}

    import datasets

    try:
        splits = datasets.load_dataset(name, config, streaming=True, revision=revision)
        split = split or (str(next(iter(splits))) if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(
                f"{source} has no split {split!r}. The splits are: {', '.join(map(str, splits))}. "
                f"Name one as hf:{name}:{config or ''}:SPLIT."
            )
        dataset = splits[split]
        names = dataset.column_names or next(iter(dataset), {field: None})
        column = records.choose(field, list(names), source)
        dataset = dataset.select_columns([column])
        if not any(map(str.strip, _texts(dataset, column, source))):
            raise InputError(f"There is no text in the field {column!r} of {source}. Name another source.")
    except InputError:
        raise
    except Exception as error:  # `datasets` passes on whatever its loaders and file systems raise
        raise InputError(
            f"Cannot stream {source}: {_reason(error)} "
            "To choose a config or a split, write hf:NAME:CONFIG:SPLIT. Local files also work as --data."
        ) from error

    def texts() -> Iterator[str]:
        try:
            yield from _texts(dataset, column, source)
        except InputError:
            raise
        except Exception as error:
            raise TempsaeError(
                f"The stream from {source} broke off: {_reason(error)} Run the same command again."
            ) from error

    return Source(texts, {**identity, "config": config, "split": split}, None, True, streamed=True)


def _texts(dataset: Any, column: str, source: str) -> Iterator[str]:
    rows = ((f"{source}, row {number}", record) for number, record in enumerate(dataset, 1))
    for text in records.texts(rows, column):
        # Nobody can mend a record on the Hub, so one over the limit is cut rather than refused.
        yield from cut([text]) if len(text) > records.RECORD_CHARACTERS else [text]


def _revision(name: str) -> str:
    """The data set's current commit. One request also fails sooner than `datasets`, which retries."""
    from huggingface_hub import HfApi, errors

    try:
        api = HfApi()
        info = api.dataset_info(name, timeout=_TIMEOUT_SECONDS, expand=["sha", "gated"])
        if info.gated:
            api.auth_check(name, repo_type="dataset")
    except errors.GatedRepoError as error:
        raise InputError(
            f"The data set {name} is gated. Accept its terms at https://huggingface.co/datasets/{name}, "
            "then log in with `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"The Hub has no data set {name!r}. Check the name, or if it is private, run `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client, and so its errors, differ between versions
        raise InputError(
            f"Cannot reach the data set {name} on the Hub: {_reason(error)} "
            "Check the network and HF_HUB_OFFLINE, or give --data a local file."
        ) from error
    return str(info.sha)


def _reason(error: Exception) -> str:
    """The error as one sentence, without tokens, passwords or signed queries."""
    text = re.sub(r"(?<=//)[^/\s]+(?=@)|(?<=\?)\S+=\S+", "...", redact(str(error)))
    return (" ".join(text.split())[:500].rstrip(".") or type(error).__name__) + "."
