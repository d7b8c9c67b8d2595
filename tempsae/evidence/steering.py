"""Steering: does pushing an edge's source make the model write text on which the target fires?

With the text fixed, an edit at one token cannot reach the same site at later tokens. So the source's direction
is added at a prompt's last token, the model samples `lag` more, and the target is read at the last of them.
Each prompt's control adds a random feature's direction at the same length, and samples with the same draws.
"""

import copy
from typing import Any

import numpy as np
import torch
from scipy.special import stdtr, stdtrit
from torch import Tensor

from tempsae.edges import CausalTest, Link
from tempsae.errors import InputError
from tempsae.lm.language_model import LanguageModel
from tempsae.runs.folder import Run

PROMPT_TOKENS = 12
_ROWS = 128  # in one forward pass


def judge(edge: Link, differences: np.ndarray, error_rate: float, tests: int) -> CausalTest:
    """A paired t test with Bonferroni's correction. To pass, the interval must lie on the weight's side of 0."""
    mean, error = differences.mean(), differences.std(ddof=1) / len(differences) ** 0.5
    freedom = len(differences) - 1
    margin = -stdtrit(freedom, error_rate / tests / 2) * error
    p_value = float(min(1.0, 2 * tests * stdtr(freedom, -np.sign(edge.weight) * mean / max(error, 1e-30))))
    interval = (float(mean - margin), float(mean + margin))
    return CausalTest(float(mean), *interval, p_value, "pass" if p_value < error_rate else "fail")


class Steering:
    def __init__(
        self, run: Run, model: LanguageModel, longest_lag: int, samples: int, strength: float, seed: int
    ) -> None:
        self._model, self._strength, self._seed, self._cutoff = (
            model,
            strength,
            seed,
            run.manifest.outlier_cutoff or np.inf,
        )
        self._dictionary = run.dictionary.to(model.device)
        self._directions = self._dictionary.directions()
        self._live = np.flatnonzero(run.relations.count > 0)
        self._largest = np.zeros(self._dictionary.features, np.float32)
        for codes in run.training_codes:
            np.maximum.at(self._largest, codes.z.indices, np.abs(codes.z.data))
        length = max(2, min(PROMPT_TOKENS, model.site.context - longest_lag))
        # Each block of prompts is run once as far as its last token, twice over: for steering and for control.
        self._blocks = [
            block.repeat(2, 1).to(model.device) for block in _prompts(run, length, samples, seed).split(_ROWS // 2)
        ]
        self._caches = [model.run(block[:, :-1], cache=True).cache for block in self._blocks]

    def differences(self, edge: Link) -> np.ndarray:
        """For each prompt, the target's activation when the source is steered, less that under its control."""
        generator = np.random.default_rng([self._seed, edge.source, edge.target, edge.lag])
        others = np.setdiff1d(self._live, [edge.source, edge.target])
        if not len(others):
            raise InputError("Controls need a third feature that fires. Train with more --latents.")
        length = self._largest[edge.source] * self._dictionary.weights["W_dec"][edge.source].norm()
        found = []
        for block, cache in zip(self._blocks, self._caches, strict=True):
            count = len(block) // 2
            features = np.concatenate([np.full(count, edge.source), generator.choice(others, count)])
            push = self._strength * length * self._directions[features]
            draws = torch.from_numpy(generator.random((edge.lag, count))).float().repeat(1, 2).to(block.device)
            target = self._continue(block[:, -1:], copy.deepcopy(cache), push, draws)[:, edge.target]
            found.append((target[:count] - target[count:]).cpu().numpy())
        return np.concatenate(found).astype(float)

    def _continue(self, token: Tensor, cache: Any, push: Tensor, draws: Tensor) -> Tensor:
        """The codes of the last of len(draws) sampled tokens, or zeros where training would have masked it."""
        model, site = self._model, self._model.site.point
        for draw in draws:
            edits = {site: lambda _, push=push: push[:, None]}
            logits = model.run(token, edits=edits, logits="last", cache=cache).logits
            cumulative = logits.float().softmax(-1).cumsum(-1)
            token = torch.searchsorted(cumulative, draw[:, None] * cumulative[:, -1:]).clamp(max=logits.shape[1] - 1)
            push = torch.zeros_like(push)
        seen = model.run(token, read=[site], cache=cache).activations[site][:, 0]
        used = model.usable(token[:, 0], torch.ones_like(token[:, 0]), seen.norm(dim=-1), self._cutoff)
        return self._dictionary.encode(seen) * used[:, None]


def _prompts(run: Run, length: int, samples: int, seed: int) -> Tensor:
    """Openings of held-out sequences, distinct while there are enough, whose last token is a used one."""
    openings = [
        ids[:length]
        for codes in run.held_out_codes
        for ids, mask in zip(*codes.by_sequence("tokens", "mask"), strict=True)
        if len(ids) >= length and mask[length - 1]
    ]
    if not openings:
        raise InputError(f"No held-out sequence has the {length} tokens that a prompt needs. Extract longer text.")
    order = np.resize(np.random.default_rng(seed).permutation(len(openings)), samples)
    return torch.from_numpy(np.stack([openings[index] for index in order])).long()
