"""Talking to the Hub about a data set: waiting while it is busy, resuming a stream, and saying why it refused."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from tempsae import progress
from tempsae.errors import InputError, TempsaeError, redact

T = TypeVar("T")

WAITS = (1, 2, 4, 8, 16, 32)  # seconds before each new try

_LONGEST_WAIT = 300  # the Hub counts requests over five minutes
_TIMEOUT_SECONDS = 10
_BUSY = (429, 500, 502, 503, 504)


def revision(name: str) -> str:
    """The data set's current commit. With no network, one request also fails sooner than `datasets` does."""
    from huggingface_hub import HfApi

    def ask() -> str:
        info = HfApi().dataset_info(name, timeout=_TIMEOUT_SECONDS, expand=["sha", "gated"])
        if info.gated:
            HfApi().auth_check(name, repo_type="dataset")
        return str(info.sha)

    try:
        return patiently(ask, name)
    except TempsaeError:
        raise
    except Exception as error:  # the HTTP client, and so its errors, differ between versions
        raise refusal(error, name) or InputError(
            f"Cannot reach the data set {name} on the Hub: {reason(error)} "
            "Check the network and HF_HUB_OFFLINE, or give --data a local file."
        ) from error


def patiently(call: Callable[[], T], name: str) -> T:
    """Call again for as long as the Hub says that it is busy."""
    waits, doubts = iter(WAITS), iter(WAITS[:2])
    while True:
        try:
            return call()
        except Exception as error:
            if _is_lost(error) and _waited(doubts, error, f"The Hub did not give a file of {name}."):
                continue
            if (status := _status(error)) not in _BUSY:
                raise
            if not _waited(waits, error, f"The Hub answered {status} for {name}."):
                remedy = "Try again later" + ", or raise your limit with `hf auth login`" * (status == 429)
                raise TempsaeError(f"The Hub still answers {status} for {name}: it is busy. {remedy}.") from error


def resumed(rows: Iterable[T], name: str) -> Iterator[T]:
    """Each row once. After a break the stream starts again, on the same commit, and passes over what was read."""
    done, waits = 0, iter(WAITS)
    while True:
        try:
            for row in islice(_unretried(rows), done, None):
                done, waits = done + 1, iter(WAITS)
                yield row
            return
        except Exception as error:
            if refused := refusal(error, name):
                raise refused from error
            if _is_lost(error):
                revision(name)  # which names the real cause, if it lasts
            broke = f"The stream from {name} broke off after {done:,} rows: {reason(error)}"
            if not (_is_lost(error) or _is_passing(error)):
                raise TempsaeError(f"{broke} Its next rows cannot be read, so stop sooner with --tokens.") from error
            if not _waited(waits, error, broke):
                raise TempsaeError(f"{broke} Run the same command again, and it resumes.") from error


def _unretried(rows: Iterable[T]) -> Iterator[T]:
    """`datasets` repeats a read that broke, and so silently drops what a compressed file had unpacked of it."""
    from datasets import config

    iterator = iter(rows)
    while True:
        tries, config.STREAMING_READ_MAX_RETRIES = config.STREAMING_READ_MAX_RETRIES, 1
        try:
            row = next(iterator)
        except StopIteration:
            return
        finally:
            config.STREAMING_READ_MAX_RETRIES = tries
        yield row


def refusal(error: Exception, name: str) -> InputError | None:
    """What to do if the Hub denied access. It answers 401 for a bad token, and to strangers for a wrong name."""
    kinds, status = {type(cause).__name__ for cause in _causes(error)}, _status(error)
    if status == 401 and "authorization" in _response(error).request.headers:
        return InputError(
            f"The Hub refused your token for {name} (401): it is wrong, revoked or expired. "
            "Correct or unset HF_TOKEN, or log in again with `hf auth login`."
        )
    if "GatedRepoError" in kinds:
        return InputError(
            f"The data set {name} is gated. Accept its terms at https://huggingface.co/datasets/{name}, "
            "then log in with `hf auth login`."
        )
    if status == 401 or kinds & {"RepositoryNotFoundError", "HFValidationError"}:
        return InputError(
            f"The Hub has no data set {name!r}. Check the name, or if it is private, run `hf auth login`."
        )
    if status == 403:
        return InputError(f"The Hub forbids reading {name}: {reason(error)} Use a token that may read it.")
    return None


def reason(error: Exception) -> str:
    """The error as one sentence, without tokens, passwords or signed queries."""
    text = re.sub(r"(?<=//)[^/\s]+(?=@)|(?<=\?)\S+=\S+", "...", redact(str(error)))
    return (" ".join(text.split())[:500].rstrip(".") or type(error).__name__) + "."


def _waited(waits: Iterator[int], error: Exception, cause: str) -> bool:
    """Sleep for the next of the waits, or as long as the Hub asks. False once they are used up."""
    if (wait := next(waits, None)) is None:
        return False
    headers = getattr(_response(error), "headers", {})
    limit = headers.get("ratelimit", "") if _status(error) == 429 else ""
    if asked := re.fullmatch(r"(\d+)", headers.get("retry-after", "")) or re.search(r"\bt=(\d+)", limit):
        wait = min(max(wait, int(asked[1])), _LONGEST_WAIT)
    progress.note(f"{cause} Trying again in {wait} s.")
    time.sleep(wait)
    return True


def _is_lost(error: Exception) -> bool:
    """The Hub's file system reports any failed look-up as a missing file."""
    return isinstance(error, FileNotFoundError) and "hf://" in str(error)


def _is_passing(error: Exception) -> bool:
    """Whether the network or the Hub failed, and not the data. httpx's errors share only their base's name."""
    bases = {base.__name__ for cause in _causes(error) for base in type(cause).__mro__}
    return _status(error) in _BUSY or bool(bases & {"ConnectionError", "TimeoutError", "RequestError"})


def _status(error: Exception) -> int | None:
    return getattr(_response(error), "status_code", None)


def _response(error: Exception) -> Any:
    return next((found for cause in _causes(error) if (found := getattr(cause, "response", None)) is not None), None)


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes
