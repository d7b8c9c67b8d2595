"""A short rule for each feature: it fires `lag_low` to `lag_high` tokens after one of a few tokens.

For each window of lags, tokens are added greedily to raise the correlation between the rule's holding and the
activation. The window whose rule correlates best wins, and "on the token" wins a near tie.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tempsae.codes import CodeFiles
from tempsae.edges import Rule

WINDOWS = np.array([(0, 0), (1, 1), (-1, -1), (2, 2), (0, 1), (1, 2), (1, 3), (0, 3), (1, 5), (1, 8), (1, 12)])
MOST_TOKENS = 24
_CANDIDATES = 128  # tokens for each window
_LEAST_GAIN = 1.004  # of the correlation, for one more token
_ON_TOKEN = 1.03  # what another window must beat it by
_PRIOR = 2  # places with no firing that each token is taken to have, against rare coincidences
_FIRINGS = 20_000  # of a feature, that choose its tokens
_ENTRIES = 30_000_000  # of codes, held at once
_LAGS = np.arange(WINDOWS.min(), WINDOWS.max() + 1)
_GAP = int(np.abs(_LAGS).max())
_COVERS = ((WINDOWS[:, :1] <= _LAGS) & (WINDOWS[:, 1:] >= _LAGS)).astype(np.float32)  # [windows, lags]


@dataclass(frozen=True)
class Firings:
    feature: int
    places: np.ndarray
    values: np.ndarray


class TokenLine:
    """The tokens of some codes in one line, with blanks between sequences, so that a lag is a plain offset."""

    def __init__(self, codes: CodeFiles) -> None:
        self._codes = codes
        columns = zip(*((one.tokens.copy(), one.position == 0, one.mask.copy()) for one in codes), strict=True)
        tokens, starts, mask = map(np.concatenate, columns)
        self._place = np.arange(len(tokens)) + _GAP * np.cumsum(starts)
        self.ids, kind = np.unique(tokens, return_inverse=True)  # a token's kind is its place in `ids`
        self.kinds = np.full(self._place[-1] + 1 + _GAP, len(self.ids), np.int32)
        self.used = np.zeros(len(self.kinds), bool)
        self.kinds[self._place], self.used[self._place], self.size = kind, mask, int(mask.sum())
        self._by_kind = np.split(self._place[np.argsort(kind, kind="stable")], np.cumsum(np.bincount(kind))[:-1])

    def firings(self) -> Iterator[Firings]:
        """Of each feature that fires."""
        blocks = 1 + sum(codes.z.nnz for codes in self._codes) // _ENTRIES
        for block in np.array_split(np.arange(self._codes.n), min(blocks, self._codes.n)):
            z = sparse.vstack([codes.z[:, block[0] : block[-1] + 1] for codes in self._codes], format="csr").tocsc()
            for feature, start, stop in zip(block.tolist(), z.indptr[:-1], z.indptr[1:], strict=True):
                if stop > start:
                    yield Firings(feature, self._place[z.indices[start:stop]], z.data[start:stop].astype(float))

    def correlation(self, rule: Rule, firings: Firings) -> float | None:
        """Over the used tokens. None if the rule holds at all of them or at none."""
        holds = np.zeros(len(self.kinds), bool)
        for kind, token in zip(np.searchsorted(self.ids, rule.tokens).tolist(), rule.tokens, strict=True):
            if kind < len(self.ids) and self.ids[kind] == token:
                holds[self._by_kind[kind][:, None] + np.arange(rule.lag_low, rule.lag_high + 1)] = True
        count, values = np.count_nonzero(holds & self.used), firings.values
        mean = values.sum() / self.size
        spread = count * (1 - count / self.size) * (values @ values - self.size * mean**2)
        return float((values[holds[firings.places]].sum() - count * mean) / spread**0.5) if spread > 0 else None

    def sums(self, places: np.ndarray, values: np.ndarray | None) -> np.ndarray:
        """[lags, kinds] the sum of `values` at the places that lie that many tokens after each kind."""
        sums = [np.bincount(self.kinds[places - lag], values, len(self.ids) + 1)[:-1] for lag in _LAGS]
        return np.array(sums, np.float32)


@dataclass(frozen=True)
class Found:
    feature: int
    rule: Rule | None
    leading: list[int]  # the rule's tokens that account for the most activation, for its label
    top_tokens: list[tuple[int, int]]  # that it fires on, by total activation, with their firings


def find_rules(line: TokenLine) -> Iterator[Found]:
    reach = _COVERS @ line.sums(np.flatnonzero(line.used), None) + _PRIOR  # [windows, kinds] places covered
    for firings in line.firings():
        step = -(-len(firings.values) // _FIRINGS)
        mean = np.float32(firings.values.sum() / line.size)
        excess = _COVERS @ line.sums(firings.places[::step], firings.values[::step] * step) - mean * reach
        chosen, estimates = _greedy(excess, reach, line.size)
        scale = (firings.values @ firings.values - line.size * float(mean) ** 2 + 1e-30) ** -0.5
        best: tuple[float, Rule | None, list[int]] = (0.0, None, [])
        # An estimate counts a place twice where two of the tokens reach it, so the best few are checked.
        for window in dict.fromkeys([0, *np.argsort(-estimates).tolist()]):
            handicap = _ON_TOKEN if window else 1
            if (kinds := chosen[window]) and estimates[window] * scale / handicap > best[0]:
                kinds.sort(key=lambda kind, of=excess[window]: -of[kind])  # type: ignore[misc]
                rule = Rule(line.ids[kinds].tolist(), *WINDOWS[window].tolist())
                if (score := (line.correlation(rule, firings) or 0) / handicap) > best[0]:
                    leading = excess[window, kinds] >= excess[window, kinds[0]] / 10
                    best = (score, rule, line.ids[kinds][leading].tolist())
        yield Found(firings.feature, best[1], best[2], list(_top_tokens(line, firings)))


def _greedy(excess: np.ndarray, reach: np.ndarray, size: int) -> tuple[list[list[int]], np.ndarray]:
    """For each window, its kinds, and their correlation times the activation's spread."""
    count = min(_CANDIDATES, excess.shape[1])
    kinds = np.argpartition(-excess / np.sqrt(reach), count - 1, axis=1)[:, :count]
    excess, reach = (np.take_along_axis(one, kinds, 1).astype(float) for one in (excess, reach))
    windows = np.arange(len(kinds))
    total, covered, best = np.zeros((3, len(kinds)))
    chosen: list[list[int]] = [[] for _ in kinds]
    for _ in range(MOST_TOKENS):
        places = covered[:, None] + reach
        score = (total[:, None] + excess) / np.sqrt(places * (1 - places / size).clip(min=0.1))
        pick = score.argmax(1)
        if not (gains := score[windows, pick] > best * _LEAST_GAIN).any():
            break
        for window, at in zip(windows[gains], pick[gains], strict=True):
            chosen[window].append(int(kinds[window, at]))
            total[window], covered[window] = total[window] + excess[window, at], places[window, at]
            best[window], excess[window, at] = score[window, at], -np.inf
    return chosen, best


def _top_tokens(line: TokenLine, firings: Firings, count: int = 10) -> Iterable[tuple[int, int]]:
    kinds = line.kinds[firings.places]
    total, fired = np.bincount(kinds, firings.values**2), np.bincount(kinds)
    top = np.argpartition(-total, min(count, len(total) - 1))[:count]
    return ((int(line.ids[kind]), int(fired[kind])) for kind in top[np.argsort(-total[top])] if fired[kind])
