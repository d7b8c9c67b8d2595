"""Scoring a label by detection: does it tell the tokens at which a feature fires from those at which it is silent?

Half of the passages mark a strong firing, and half a token at which the feature is silent, so a constant answer scores
0.5. The idea is from EleutherAI's delphi.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from tempsae.graph.context import STRONG
from tempsae.graph.features import Rule
from tempsae.graph.occurrences import ByFeature
from tempsae.lm.vocabulary import Vocabulary
from tempsae.sequences.codes import CodeFiles, Codes

BEFORE, AFTER = 20, 2  # tokens round the marked one
FEWEST = 10  # passages, for a score
ERROR_RATE = 0.05  # of taking a guesser's score for more than chance


@dataclass(frozen=True)
class Passages:
    codes: Codes
    rows: np.ndarray  # the marked tokens
    fires: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def first(self, count: int) -> "Passages":
        """An even count of a sample is balanced too."""
        return self.only(slice(count))

    def only(self, chosen: np.ndarray | slice) -> "Passages":
        return replace(self, rows=self.rows[chosen], fires=self.fires[chosen])

    @cached_property
    def earlier(self) -> np.ndarray:
        """[passages, lag] the token ids at lags 0 to BEFORE."""
        return self._at(np.arange(BEFORE + 1))

    def _at(self, lags: np.ndarray) -> np.ndarray:
        """-1 beyond the sequence."""
        rows = self.rows[:, None]
        inside = (lags <= self.codes.position[rows]) & (-lags <= self.codes.remaining[rows])
        return np.where(inside, self.codes.tokens.take(rows - lags, mode="clip"), -1)

    def holds(self, rule: Rule | None) -> np.ndarray:
        if rule is None:
            return np.zeros(len(self), bool)
        return np.isin(self._at(np.arange(rule.lag_low, rule.lag_high + 1)), rule.tokens).sum(1) > 0

    def score(self, answers: np.ndarray) -> float:
        return float(np.mean(answers == self.fires))

    def beats_chance(self, score: float) -> bool:
        """By a one-sided binomial test."""
        return bool(bdtrc(round(score * len(self)) - 1, len(self), 0.5) <= ERROR_RATE)

    def texts(self, vocabulary: Vocabulary) -> list[dict[str, str]]:
        found = []
        for row in self.rows.tolist():
            position = int(self.codes.position[row])
            sequence = self.codes.tokens[row - position : row + self.codes.remaining[row] + 1].tolist()
            text, ((start, end),) = vocabulary.passage(sequence, [position], BEFORE, AFTER)
            found.append({"before": text[:start], "token": text[start:end], "after": text[end:]})
        return found


class Sampler:
    """Draws passages for some nodes from one part of a run's text, outside repeated passages."""

    def __init__(self, chunks: CodeFiles, nodes: list[int]) -> None:
        self.codes = codes = Codes.joined(list(chunks.only(np.array(nodes))))
        self._nodes, self._columns = nodes, ByFeature(codes)
        self._used = used = np.flatnonzero(codes.fresh)
        self._by_token = used[np.argsort(codes.tokens[used], kind="stable")]
        self._starts = np.append(0, codes.token_counts.cumsum()).astype(int)

    def places(self, token: int) -> np.ndarray:
        return self._by_token[self._starts[token] : self._starts[token + 1]]

    def firings(self, node: int) -> tuple[np.ndarray, np.ndarray]:
        """Its rows and values."""
        rows, values = self._columns.firings(self._nodes.index(node))
        kept = self.codes.fresh[rows] & (values > 0)
        return rows[kept], values[kept]

    def activations(self, node: int) -> np.ndarray:
        return self._columns.dense(self._nodes.index(node))

    @cached_property
    def every(self) -> Passages:
        """One for each used token, repeated or not."""
        rows = np.flatnonzero(self.codes.mask)
        return Passages(self.codes, rows, np.zeros(len(rows), bool))

    def draw(self, node: int, most: int) -> Passages:
        """Firings and silences in turn. They follow from the node alone, so a second command asks the same."""
        codes, generator, activations = self.codes, np.random.default_rng(node), self.activations(node)
        (rows, values), silent = self.firings(node), self._used[activations[self._used] == 0]
        if not (len(rows) and len(silent)):
            return Passages(codes, rows[:0], np.zeros(0, bool))
        strong = generator.permutation(rows[values > STRONG * np.quantile(values, 0.99)])
        sequence = strong - codes.position[strong]
        firings = strong[np.sort(np.unique(sequence, return_index=True)[1])][: most // 2]

        # Every other silence is the firing's own token somewhere else, if the feature is silent there. So a label must
        # get the context right as far as the feature needs one.
        tokens = codes.tokens[firings]
        alike = self._by_token[generator.integers(self._starts[tokens], self._starts[tokens + 1])]
        is_hard = (np.arange(len(firings)) % 2 == 0) & (activations[alike] == 0)
        silences = np.where(is_hard, alike, generator.choice(silent, len(firings)))
        marked = np.stack([firings, silences], axis=1).ravel()
        return Passages(codes, marked, activations[marked] > 0)
