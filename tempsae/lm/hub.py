"""Naming a language model, and fetching its parts with errors that say what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from tempsae.artifacts import files
from tempsae.errors import InputError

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


@contextmanager
def fetching(what: str) -> Iterator[None]:
    """Turn the many ways in which loading from the Hub or a folder fails into one InputError."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError) as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        story = " ".join(f"{type(cause).__name__}: {cause}" for cause in causes)
        raise InputError(f"Cannot load {what}: {_diagnosis(story) or str(error).strip()[:400]}") from error


def _diagnosis(story: str) -> str | None:
    login = "accept its licence on huggingface.co, then log in with `hf auth login` or set HF_TOKEN."
    if "trust_remote_code" in story:
        return "it needs to run code from its own repository. If you trust that code, add --trust-remote-code."
    if "GatedRepoError" in story:
        return f"it is gated. To get access, {login}"
    if "HFValidationError" in story:
        return "it is neither a folder nor a Hub id such as EleutherAI/pythia-70m-deduped. Check the name."
    if re.search(r"RepositoryNotFoundError|\b40[134] (Forbidden|Not Found|Client Error)", story):
        return (
            "there is no such folder, and the Hub does not know it or refuses access. Check the name. "
            f"If it is gated or private, {login}"
        )
    if re.search(r"LocalEntryNotFoundError|OfflineModeIsEnabled|ConnectError|ConnectionError", story):
        return (
            "it is not in the cache, and the Hub cannot be reached. Check the name and the network, or "
            "download it elsewhere and give its folder."
        )
    return None


def revision(name: str) -> str:
    """The Hub commit that the model resolves to, or a fingerprint of a folder's weights."""
    if is_folder(name):
        digest = xxhash.xxh3_64()
        for path in sorted([*Path(name).glob("*.safetensors"), *Path(name).glob("pytorch_model*.bin")]):
            with open(path, "rb") as file:
                size = path.stat().st_size
                for start in range(0, size, max(size // 16, 1 << 18)):
                    file.seek(start)
                    digest.update(file.read(1 << 18))
        return f"folder-{digest.hexdigest()}"
    from huggingface_hub import hf_hub_download

    with fetching(f"the model {name}"):
        return Path(hf_hub_download(name, "config.json")).parent.name


def local_folder(name: str, commit: str) -> Path | None:
    """Where the model's files lie on this machine, without asking the Hub."""
    if is_folder(name):
        return Path(name) if Path(name).is_dir() else None
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=commit)
    return Path(config).parent if isinstance(config, str) else None


def has_file(name: str, commit: str | None, file: str) -> bool:
    if is_folder(name):
        return (Path(name) / file).exists()
    from transformers.utils import cached_file

    with fetching(f"the model {name}"):
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(name, file, revision=commit, **lenient) is not None


def adapter_refusal(name: str) -> InputError:
    return InputError(
        f"{name} holds an adapter (adapter_config.json), which would not be applied. Merge it into its model with "
        "PEFT's merge_and_unload, save that in a new folder, and give the folder."
    )


def load(loader: Any, name: str, pinned: str | None, trust_remote_code: bool, **options: Any) -> Any:
    """Call a transformers class's `from_pretrained`, at the revision `pinned`."""
    if is_folder(name) and not (Path(name) / "config.json").is_file():
        raise InputError(f"Cannot load the model {name}: there is no config.json there. Put the model back.")
    with fetching(f"the model {name}"):
        at = None if is_folder(name) else pinned
        return loader.from_pretrained(name, revision=at, trust_remote_code=trust_remote_code, **options)


def tokenizer_fingerprint(tokenizer: Any) -> str:
    return files.fingerprint(tokenizer.get_vocab())
