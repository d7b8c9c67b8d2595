"""Planted codes with topics, and runs trained on their mixtures."""

import numpy as np

import tempsae
from tests import tiny

POSITIONS = 64


def fire(generator, shape, rate):
    return ((generator.random(shape) < rate) * generator.uniform(0.5, 1.5, shape)).astype(np.float32)


def topics(generator, sequences, count=20, rate=0.3):
    """Each sequence has one topic, whose five features fire at random."""
    own = np.arange(5 * count) // 5 == generator.integers(count, size=(sequences, 1, 1))
    return fire(generator, (sequences, POSITIONS, 5 * count), rate) * own


def pairs(generator, sequences, count, low, high, rate=0.01):
    """`count` sources and then their targets. Each firing is followed, 7 times in 10, at a lag from low to high."""
    sources, targets = (fire(generator, (sequences, POSITIONS, count), one) for one in (rate, rate / 2))
    sequence, position, pair = np.nonzero(sources * (generator.random(sources.shape) < 0.7))
    position = position + generator.integers(low, high + 1, len(pair))
    inside = position < POSITIONS
    targets[sequence[inside], position[inside], pair[inside]] += generator.uniform(0.5, 1.5, inside.sum())
    return np.concatenate([sources, targets], axis=2)


def trained(z, width, generator, folder, **options):
    """A run on a random mixture of the codes, and the planted feature nearest to each of its own."""
    directions = generator.standard_normal((z.shape[2], width)).astype(np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    store = tiny.store_of(z @ directions, folder)
    options = {"latents": z.shape[2], "topk": 8, "tau": 12, "tokens": "400k", "alpha": 0} | options
    run = tempsae.train(store, out=folder / "run", **options).path
    return run, (tempsae.load(run).dictionary.directions().numpy() @ directions.T).argmax(1)
