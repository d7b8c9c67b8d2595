"""Stage 1 at the paper's shape, beside the dense ceiling, the encoder's product and the peers."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.measuring import Row, apart, clock, rate
from benchmarks.peers import PEERS
from tempsae import devices
from tempsae.activations.split import first_tokens, split
from tempsae.activations.store import Store
from tempsae.fit.feed import Feed
from tempsae.fit.joint import Trainer
from tempsae.fit.plan import Plan
from tempsae.ranks import ALONE
from tempsae.settings.fitting import TrainSettings

LATENTS, BATCH = 3072, 2048
DENSE_FLOP = 1.19e9  # a token, forward and backward, with dense B and M at the paper's shape


def measure(store: Path, tokens: int, device: torch.device) -> Iterator[Row]:
    width = Store(store).width
    x, weight = torch.randn(BATCH, width, device=device), torch.randn(LATENTS, width, device=device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        plain = rate(lambda: x @ weight.T, BATCH)
        ours = rate(lambda: devices.linear(x, weight), BATCH)
    floor = max(plain, ours)
    flops = floor * 2 * width * LATENTS
    (joint, _), peak = apart(_train, "tempsae", store, tokens, 0.1, device)
    yield Row(
        "stage 1, alpha 0.1",
        joint,
        "the dense ceiling",
        flops / DENSE_FLOP,
        80,
        peak,
        f"{flops / 1e9:.0f} GFLOP/s",
    )
    (alone, explained), peak = apart(_train, "tempsae", store, tokens, 0.0, device)
    yield Row("stage 1, alpha 0", alone, "the encoder's product, torch", plain, 0.65, peak)
    yield Row("stage 1, alpha 0", alone, "the same, by our faster call", ours)
    for peer in PEERS:
        (theirs, their_explained), peak = apart(_train, peer, store, tokens, 0.0, device)
        remark = f"explained variance {explained:.3f} against {their_explained:.3f}, in {peak / 1e9:.1f} GB"
        yield Row("stage 1, alpha 0", alone, peer, theirs, 1.25, remark=remark)


def _train(who: str, path: Path, tokens: int, alpha: float, device: torch.device) -> tuple[float, float]:
    """Tokens a second, reading the store included, and held-out explained variance."""
    store = Store(path)
    parts = split(store)

    def train(tokens: int) -> Callable[[Tensor], Tensor]:
        settings = TrainSettings(path, alpha=alpha, tokens=tokens, batch_size=BATCH)
        plan = Plan.of(settings, LATENTS, store.width, store.tokens)
        feed = Feed(store, parts.training, plan, device, ALONE)
        if who != "tempsae":
            torch.manual_seed(0)
            return PEERS[who]((batch.activations[batch.mask] for batch in feed.batches(0)), plan, store.width, device)
        trainer = Trainer(plan, store.width, feed, device, ALONE)
        for _ in trainer.run():
            pass
        dictionary = trainer.model.dictionary()
        return lambda x: dictionary.decode(dictionary.encode(x))

    train(2 * BATCH)  # imports and compiles
    started = clock()
    reconstruct = train(tokens)
    seconds = clock() - started
    held_out = store.read(first_tokens(store, parts.held_out, 8192)).to(device)
    with torch.no_grad():
        x = held_out.activations[held_out.mask]
        return tokens / seconds, float(1 - (x - reconstruct(x)).square().sum() / (x - x.mean(0)).square().sum())
