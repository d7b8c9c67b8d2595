"""Naming a language model, and fetching its parts with errors that say what to do."""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from tempsae.artifacts import files
from tempsae.base import retrying
from tempsae.base.errors import InputError, TempsaeError
from tempsae.lm.quiet import no_bars
from tempsae.text.hub import denial

T = TypeVar("T")

_IDLE_KEYS = ("_name_or_path", "transformers_version", "use_cache")
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_PUBLISHERS = {
    r"(pythia|gpt-neo|gpt-j)-.*": "EleutherAI",
    r"gpt2(-medium|-large|-xl)?": "openai-community",
    r"distilgpt2": "distilbert",
    r"gemma-.*": "google",
    r"(meta-)?llama-.*": "meta-llama",
    r"qwen.*": "Qwen",
    r"opt-.*": "facebook",
    r"smollm.*": "HuggingFaceTB",
}


def canonical(name: str) -> str:
    """A folder's absolute path, or the full Hub id."""
    if Path(name).is_dir():
        return str(Path(name).resolve())
    name = "gpt2" if name == "gpt2-small" else name
    publisher = next((who for pattern, who in _PUBLISHERS.items() if re.fullmatch(pattern, name.lower())), None)
    return f"{publisher}/{name}" if publisher and "/" not in name else name


def is_folder(name: str) -> bool:
    return Path(name).is_absolute()


def fetch(what: str, call: Callable[[], T]) -> T:
    """Try again while the Hub is busy, and turn the many other ways in which loading fails into one InputError."""
    try:
        with no_bars():
            return retrying.patiently(call, what)
    except (TempsaeError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"Cannot load {what}: {denial(error) or _diagnosis(error)}") from error


def _diagnosis(error: Exception) -> str:
    story = " ".join(f"{type(cause).__name__}: {cause}" for cause in retrying.causes(error))
    if "trust_remote_code" in story:
        return "it needs to run code from its own repository. If you trust that code, add --trust-remote-code."
    if retrying.status(error) == 404 and "RemoteEntryNotFoundError" not in story:
        return "there is no such folder, and the Hub does not know it. Check the name and any --revision."
    if re.search(r"LocalEntryNotFoundError|OfflineModeIsEnabled|ConnectError|ConnectionError", story):
        return (
            "it is not in the cache, and the Hub cannot be reached. Check the name and the network, or "
            "download it elsewhere and give its folder."
        )
    return f"it lacks {error}." if type(error) is KeyError else str(error)[:400]


def revision(name: str, wanted: str | None = None) -> str:
    """The Hub commit that the model's branch, tag or commit resolves to, or a fingerprint of a folder's weights."""
    if is_folder(name):
        if wanted:
            raise InputError(f"--revision names a version on the Hub, and {name} is a folder. Leave one of them out.")
        digest = xxhash.xxh3_64()
        for path in sorted([*Path(name).glob("*.safetensors"), *Path(name).glob("pytorch_model*.bin")]):
            with open(path, "rb") as file:
                size = path.stat().st_size
                for start in range(0, size, max(size // 16, 1 << 18)):
                    file.seek(start)
                    digest.update(file.read(1 << 18))
        return f"folder-{digest.hexdigest()}"
    from huggingface_hub import hf_hub_download

    what = f"the model {name}" + (f" at revision {wanted}" if wanted else "")
    try:
        return Path(fetch(what, lambda: hf_hub_download(name, "config.json", revision=wanted))).parent.name
    except InputError as error:
        if type(error.__cause__).__name__ == "RemoteEntryNotFoundError":
            refuse_adapter(name, wanted)
        raise


def details(name: str) -> str | None:
    """For a folder, a fingerprint of its configuration and of the start of every tensor, which `revision` may skip."""
    if not is_folder(name):
        return None
    digest = xxhash.xxh3_64()
    try:
        config = json.loads((Path(name) / "config.json").read_bytes())
        digest.update(files.fingerprint({key: config[key] for key in config if key not in _IDLE_KEYS}).encode())
        for path in sorted(Path(name).glob("*.safetensors")):
            with open(path, "rb") as file:
                size = min(int.from_bytes(file.read(8), "little"), 1 << 27)
                header = json.loads(file.read(size))
                for key in sorted(header.keys() - {"__metadata__"}):
                    file.seek(8 + size + header[key]["data_offsets"][0])
                    digest.update(file.read(4096))
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"Cannot load the model {name}: one of its files is damaged. Copy it again.") from error
    return digest.hexdigest()


def require_folder(name: str) -> None:
    if not (Path(name) / "config.json").is_file():
        raise InputError(
            f"Cannot load the model {name}: there is no config.json there. If it has moved, give its folder as --model."
        )


def local_folder(name: str, commit: str) -> Path | None:
    """Where the model's files lie on this machine, without asking the Hub."""
    if is_folder(name):
        return Path(name) if Path(name).is_dir() else None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=commit)
    return Path(config).parent if isinstance(config, str) else None


def refuse_adapter(name: str, commit: str | None) -> None:
    """transformers applies an adapter or passes over it, according to whether PEFT happens to be installed."""
    from transformers.utils import find_adapter_config_file

    find = partial(find_adapter_config_file, name, revision=commit)
    if fetch(f"the model {name}", find if is_folder(name) else partial(_with_every_file, find)):
        raise InputError(
            f"{name} holds an adapter (adapter_config.json), which tempsae does not apply. Merge it into its model "
            "with PEFT's merge_and_unload, save that in a new folder, and give the folder."
        )


def has_file(name: str, commit: str | None, file: str) -> bool:
    """With the Hub out of reach, the cache answers, as it does when the model loads."""
    if is_folder(name):
        return (Path(name) / file).exists()
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if (cached := try_to_load_from_cache(name, file, revision=commit)) is not None:
        return isinstance(cached, str)
    try:
        return bool(fetch(f"the model {name}", lambda: get_hf_file_metadata(hf_hub_url(name, file, revision=commit))))
    except InputError:
        return False


def refuse_two_sets_of_weights(name: str, commit: str) -> None:
    """transformers prefers a single file to shards, and a branch may have kept that file from another checkpoint."""
    folder = local_folder(name, commit)

    def has_shards(stem: str, suffix: str) -> bool:
        here = folder and any(folder.glob(f"{stem}-0*-of-0*.{suffix}"))
        return bool(here) or has_file(name, commit, f"{stem}.{suffix}.index.json")

    safe_shards, pickled_shards = has_shards("model", "safetensors"), has_shards("pytorch_model", "bin")
    preferred = {"model.safetensors": safe_shards or pickled_shards, "pytorch_model.bin": pickled_shards}
    for single, hides_shards in preferred.items():
        if hides_shards and has_file(name, commit, single):
            download = f"`hf download {name} --revision {commit} --local-dir FOLDER`"
            remedy = (
                "Remove the stale one."
                if is_folder(name)
                else f"Run {download}, remove the stale one, and give FOLDER."
            )
            raise InputError(f"{name} holds two sets of weights, {single} and numbered shards. {remedy}")


def load(loader: Any, name: str, pinned: str | None, trust_remote_code: bool, **options: Any) -> Any:
    """Call a transformers class's `from_pretrained`, at the revision `pinned`."""
    call = partial(loader.from_pretrained, name, trust_remote_code=trust_remote_code, **options)
    if is_folder(name):
        require_folder(name)
        return fetch(f"the model {name}", call)
    # Otherwise transformers posts the name of a model that has only .bin weights to a conversion service.
    was_set = _NO_CONVERSION in os.environ
    os.environ.setdefault(_NO_CONVERSION, "1")
    try:
        return fetch(f"the model {name}", partial(_with_every_file, partial(call, revision=pinned)))
    finally:
        if not was_set:
            os.environ.pop(_NO_CONVERSION, None)


def _with_every_file(call: Callable[[], T]) -> T:
    """transformers takes a file that the Hub was too busy to send for one that does not exist, and goes on without.

    So a call that met a busy Hub fails, even if it returned. The next try finds in the cache whatever did arrive.
    """
    from huggingface_hub import get_session

    responses: list[Any] = []
    hooks = get_session().event_hooks["response"]
    hooks.append(responses.append)
    try:
        return call()
    finally:
        hooks.remove(responses.append)
        for response in responses:
            if response.status_code in retrying.BUSY and not response.request.url.path.startswith("/api/models/"):
                response.raise_for_status()


def tokenizer_fingerprint(tokenizer: Any) -> str:
    return files.fingerprint(tokenizer.get_vocab())
