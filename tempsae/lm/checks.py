"""Checks of a loaded model by what it computes, so that they also cover families that tempsae has never seen."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tempsae.base.errors import InputError
from tempsae.lm.site import HOOKS, HookPoint, Site
from tempsae.lm.tracing import Tracer

_ROWS, _LENGTH = 3, 12


def check_site(tracer: Tracer, site: Site) -> None:
    """Refuse a model whose site does not hold one vector a token, computed from that token and earlier ones."""
    tokens, others = _tokens(tracer, site, 0), _tokens(tracer, site, 1)
    shared = max(1, tokens.shape[1] // 4)
    others[:, :shared] = tokens[:, :shared]
    kind = f"{site.model} ({tracer.family})"
    with _refusing(f"{kind} cannot be read at block {site.layer}", "Store its activations with --from-array."):
        found, again = (tracer.run(ids, [site.point]).activations[site.point] for ids in (tokens, others))
        if found.shape != (*tokens.shape, site.width):
            raise InputError(
                f"For {list(tokens.shape)} tokens, block {site.layer} of {kind} gives {list(found.shape)}, which has "
                f"an extra axis or is not [rows, tokens, {site.width}]. Store what you need with --from-array."
            )
        if _error(found[:, :shared], again[:, :shared]) > (1e-5 if tracer.repeatable else _rounding(site)):
            raise InputError(
                f"{kind} is not causal: later tokens leak into the activations of earlier ones, so a lag would mean "
                "nothing. Choose a causal, decoder-only language model."
            )
        alone = tracer.run(tokens[:1, :shared], [site.point]).activations[site.point]
        if tracer.repeatable and _error(alone, found[:1, :shared]) > 10 * _rounding(site):
            raise InputError(
                f"In {kind}, a sequence's activations depend on the batch that it is in. Store them with --from-array."
            )
        _check_stream(tracer, site, tokens, kind)
        if site.hook in ("attention", "middle", "mlp"):
            _check_sublayers(tracer, site, tokens, kind)


def _check_stream(tracer: Tracer, site: Site, tokens: Tensor, kind: str) -> None:
    if tracer.layout.depth > 1:
        leaving, entering = tracer.run(tokens, [HookPoint(0, "output"), HookPoint(1, "input")]).activations.values()
        if leaving.shape != entering.shape or _error(leaving, entering) > _rounding(site):
            raise InputError(
                f"One block's output is not the next one's input in {kind}, so tempsae cannot find its residual "
                "stream. Store its activations with --from-array."
            )


def _check_sublayers(tracer: Tracer, site: Site, tokens: Tensor, kind: str) -> None:
    """The modules that bear the usual names must add up to the block."""
    hooks = ("input", "attention", "middle") if site.hook == "middle" else ("input", "attention", "mlp", "output")
    *parts, whole = tracer.run(tokens, [HookPoint(site.layer, hook) for hook in hooks]).activations.values()
    if _error(torch.stack(parts).sum(0), whole) > _rounding(site):
        raise InputError(
            f"tempsae cannot locate the {HOOKS[site.hook]} of {kind}: what its sublayers return does not add up to "
            "the residual stream. Read a block's input or output."
        )


def check_cache(tracer: Tracer, site: Site) -> None:
    """Refuse a model unless a copy of its cache continues a text just as a whole pass does."""
    tokens = _tokens(tracer, site, 0)
    cannot = f"{site.model} ({tracer.family}) cannot be steered or sampled from"
    remedy = "Test its edges with `intervene --mode patch`."
    with _refusing(cannot, remedy):
        if (cache := tracer.run(tokens[:, :-1], cache=True).cache) is None:
            raise InputError(f"{cannot}: this kind of model keeps no key-value cache. {remedy}")
        continued = tracer.run(tokens[:, -1:], logits="last", cache=copy.deepcopy(cache)).logits
    whole = tracer.run(tokens, logits="last").logits
    if _error(continued[:, None].float(), whole[:, None].float()) > 10 * _rounding(site):
        raise InputError(f"{cannot}: its key-value cache changes what it predicts. {remedy}")


def _tokens(tracer: Tracer, site: Site, seed: int) -> Tensor:
    shape, generator = (_ROWS, min(_LENGTH, site.context)), torch.Generator().manual_seed(seed)
    return torch.randint(min(tracer.vocabulary, 1000), shape, generator=generator, device="cpu")


def _error(one: Tensor, other: Tensor) -> float:
    """The relative error at the worst token of the median row."""
    return float(((one - other).norm(dim=-1) / other.norm(dim=-1)).nan_to_num().amax(1).median())


def _rounding(site: Site) -> float:
    return max(1e-4, 4 * torch.finfo(getattr(torch, site.dtype)).eps)


@contextmanager
def _refusing(what: str, remedy: str) -> Iterator[None]:
    """A family that works in some unforeseen way may fail with any error."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"{what} ({type(error).__name__}: {str(error).strip()[:200]}). {remedy}") from error
