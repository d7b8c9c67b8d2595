"""A short rule for each feature: it fires `lag_low` to `lag_high` tokens after one of a few tokens.

For each window of lags, tokens are added greedily to raise the correlation between the rule's holding and the
activation. The window whose rule correlates best wins, and "on the token" wins a near tie.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tempsae.base import devices
from tempsae.graph.features import Rule
from tempsae.lm.vocabulary import BROKEN, CUT, Vocabulary
from tempsae.sequences.codes import CodeFiles

WINDOWS = np.array([(0, 0), (1, 1), (-1, -1), (2, 2), (0, 1), (1, 2), (1, 3), (0, 3), (1, 5), (1, 8), (1, 12)])
MOST_TOKENS = 48
_CANDIDATES = 128  # tokens for each window
_LEAST_GAIN = 1.001  # of the correlation, for one more token
_ON_TOKEN = 1.03  # what another window must beat it by
_PRIOR = 2  # places with no firing that each token is taken to have, against rare coincidences
_FIRINGS = 20_000  # of a feature, that choose its tokens
_ENTRIES = 30_000_000  # of codes, held at once
_SUMS_BYTES = 8 << 20  # of the features that are scored together, on a CPU
_TOP_TOKENS = 10
_SPELLED = 64  # places of a token that holds part of a character, which show what it stands for
_GREEDY = 256  # features at a time
_LAGS = np.arange(WINDOWS.min(), WINDOWS.max() + 1)
_GAP = int(np.abs(_LAGS).max())
_COVERS = ((WINDOWS[:, :1] <= _LAGS) & (WINDOWS[:, 1:] >= _LAGS)).astype(np.float32)  # [windows, lags]


@dataclass(frozen=True)
class FeatureFirings:
    feature: int
    places: np.ndarray
    values: np.ndarray


class TokenLine:
    """The tokens of some codes in one line, with blanks between sequences, so that a lag is a plain offset."""

    def __init__(self, codes: CodeFiles) -> None:
        self._codes, self._entries = codes, sum(one.z.nnz for one in codes)
        columns = zip(*((one.tokens.copy(), one.position == 0, one.mask.copy()) for one in codes), strict=True)
        tokens, starts, mask = map(np.concatenate, columns)
        self._place = np.arange(len(tokens)) + _GAP * np.cumsum(starts)
        self.ids, kind = np.unique(tokens, return_inverse=True)  # a token's kind is its place in `ids`
        self.kinds = np.full(self._place[-1] + 1 + _GAP, len(self.ids), np.int32)
        self.used = np.zeros(len(self.kinds), bool)
        self.kinds[self._place], self.used[self._place], self.size = kind, mask, int(mask.sum())
        self._by_kind = np.split(self._place[np.argsort(kind, kind="stable")], np.cumsum(np.bincount(kind))[:-1])

    def firings(self, features: Iterable[int] | None = None) -> Iterator[FeatureFirings]:
        """Of each of these features that fires, in order. By default, of all."""
        wanted = np.arange(self._codes.n) if features is None else np.array(sorted(features), int)
        if not len(wanted):
            return
        blocks = 1 + self._entries * len(wanted) // self._codes.n // _ENTRIES
        for block in np.array_split(wanted, min(blocks, len(wanted))):
            z = sparse.vstack([codes.z[:, block] for codes in self._codes], format="csr").tocsc()
            for feature, start, stop in zip(block.tolist(), z.indptr[:-1], z.indptr[1:], strict=True):
                if stop > start:
                    yield FeatureFirings(feature, self._place[z.indices[start:stop]], z.data[start:stop].astype(float))

    def characters(self, place: int, vocabulary: Vocabulary) -> str:
        """The whole characters that the token at this place is a part of."""
        kinds = self.kinds[place - _GAP : place + _GAP]
        blanks = np.flatnonzero(kinds == len(self.ids))
        start, stop = blanks[blanks < _GAP].max(initial=-1) + 1, blanks[blanks > _GAP].min(initial=len(kinds))
        return vocabulary.passage(self.ids[kinds[start:stop]].tolist(), [int(_GAP - start)], 0, 0)[0]

    def correlation(self, rule: Rule, firings: FeatureFirings) -> float | None:
        """Over the used tokens. None if the rule holds at all of them or at none."""
        holds = np.zeros(len(self.kinds), bool)
        for kind, token in zip(np.searchsorted(self.ids, rule.tokens).tolist(), rule.tokens, strict=True):
            if kind < len(self.ids) and self.ids[kind] == token:
                holds[self._by_kind[kind][:, None] + np.arange(rule.lag_low, rule.lag_high + 1)] = True
        count, values = np.count_nonzero(holds & self.used), firings.values
        mean = values.sum() / self.size
        spread = count * (1 - count / self.size) * (values @ values - self.size * mean**2)
        return float((values[holds[firings.places]].sum() - count * mean) / spread**0.5) if spread > 0 else None


@dataclass(frozen=True)
class Found:
    feature: int
    rule: Rule | None
    leading: list[int]  # the rule's tokens that account for the most activation, for its label
    top_tokens: list[tuple[int, int]]  # that it fires on, by total activation, with their firings


def find_rules(
    line: TokenLine, device: torch.device = devices.CPU, features: Iterable[int] | None = None
) -> Iterator[Found]:
    windows, every = _Windows(line, device), line.firings(features)
    while some := list(islice(every, _GREEDY)):
        pieces = (windows.candidates(some[first : first + windows.step]) for first in range(0, len(some), windows.step))
        kinds, excess, reach = map(torch.cat, zip(*pieces, strict=True))
        chosen, estimates = _greedy(excess.double(), reach.double(), line.size)
        gains, order = excess.where(chosen, -torch.inf).sort(descending=True, stable=True)
        found = (one.cpu().numpy() for one in (kinds.gather(-1, order), gains, estimates))
        for firings, *own in zip(some, *found, strict=True):
            yield Found(firings.feature, *_best(line, firings, *own), list(_top_tokens(line, firings)))


@dataclass(frozen=True)
class Words:
    """A feature's `leading` and `top_tokens` as text."""

    leading: list[str]
    top: list[tuple[str, int]]


def words_of(line: TokenLine, found: Mapping[int, Found], vocabulary: Vocabulary) -> dict[int, Words]:
    """A token that holds part of a character is given as the characters that it is part of where the feature fires."""

    def texts(token: int, firings: FeatureFirings, lags: range) -> Counter[str]:
        if BROKEN not in (piece := vocabulary.piece(token)):
            return Counter([piece])
        places = (firings.places[:, None] - np.array(lags)).ravel()
        places = places[line.kinds[places] == np.searchsorted(line.ids, token)]
        sample = places[:: 1 + len(places) // _SPELLED].tolist()
        whole = Counter(text for place in sample if CUT not in (text := line.characters(place, vocabulary)))
        return whole or Counter([vocabulary.spelled(token)])

    def words(one: Found, firings: FeatureFirings) -> Words:
        lags = range(one.rule.lag_low, one.rule.lag_high + 1) if one.rule else range(1)
        leading = [text for token in one.leading for text, _ in texts(token, firings, lags).most_common(3)]
        top: dict[str, int] = {}
        for token, fired in one.top_tokens:
            shares = texts(token, firings, range(1))
            for text, count in shares.most_common():
                top[text] = top.get(text, 0) + round(fired * count / shares.total())
        return Words(leading, list(top.items())[:_TOP_TOKENS])

    return {one.feature: words(found[one.feature], one) for one in line.firings(found)}


class _Windows:
    """Sums of activations over the places that each window of lags reaches from each kind of token, on a device."""

    def __init__(self, line: TokenLine, device: torch.device) -> None:
        self._size, self._count, self._device = line.size, len(line.ids) + 1, device
        self._kinds, self._covers = self._send(line.kinds), self._send(_COVERS)
        self.step = max(1, max(_SUMS_BYTES, devices.working_bytes(device) // 4) // (4 * len(_LAGS) * self._count))
        self._reach = self._sums([(np.flatnonzero(line.used), np.ones(line.size))])[0] + _PRIOR

    def _send(self, values: np.ndarray) -> Tensor:
        return devices.send(torch.from_numpy(values), self._device)

    def _sums(self, series: list[tuple[np.ndarray, np.ndarray]]) -> Tensor:
        """[series, windows, kinds], from each series' places and its values there."""
        places, values = map(np.concatenate, zip(*series, strict=True))
        at, added = self._send(places), self._send(values.astype(np.float32))
        starts = self._send(self._count * np.arange(len(series)).repeat([len(one) for one, _ in series]))
        sums = torch.zeros(len(_LAGS), len(series) * self._count, device=self._device)
        for of_lag, lag in zip(sums, _LAGS.tolist(), strict=True):
            of_lag.index_add_(0, starts + self._kinds.index_select(0, at - lag), added)
        return (self._covers @ sums).unflatten(1, (-1, self._count))[..., :-1].transpose(0, 1)

    def candidates(self, features: list[FeatureFirings]) -> tuple[Tensor, Tensor, Tensor]:
        """As [features, windows, candidates]: the likeliest kinds, their activation above the mean, and their reach."""
        steps = [-(-len(one.values) // _FIRINGS) for one in features]
        sums = self._sums([(one.places[::n], one.values[::n] * n) for one, n in zip(features, steps, strict=True)])
        means = self._send(np.array([one.values.sum() / self._size for one in features], np.float32))
        excess = sums.addcmul_(means[:, None, None], self._reach, value=-1)
        kinds = (excess * self._reach.rsqrt()).topk(min(_CANDIDATES, excess.shape[2])).indices
        return kinds, excess.gather(2, kinds), self._reach.expand_as(excess).gather(2, kinds)


def _greedy(excess: Tensor, reach: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """For each window, a mask of its chosen candidates, and their correlation times the activation's spread."""
    total, covered, best = excess.new_zeros(3, *excess.shape[:-1], 1)
    chosen = torch.zeros_like(excess, dtype=torch.bool)
    for _ in range(MOST_TOKENS):
        places = covered + reach
        scores = (total + excess) * (places * (1 - places / size).clamp(min=0.1)).rsqrt()
        score, pick = scores.masked_fill_(chosen, -torch.inf).max(-1, keepdim=True)
        gains = score > best * _LEAST_GAIN
        chosen.scatter_(-1, pick, gains | chosen.gather(-1, pick))
        total, covered = total + gains * excess.gather(-1, pick), covered + gains * reach.gather(-1, pick)
        best = score.where(gains, best)
    return chosen, best[..., 0]


def _best(
    line: TokenLine, firings: FeatureFirings, kinds: np.ndarray, excess: np.ndarray, estimates: np.ndarray
) -> tuple[Rule | None, list[int]]:
    """The best window's rule and leading tokens. Kinds come in falling order of excess, which is -inf if unchosen."""
    scale = (firings.values @ firings.values - firings.values.sum() ** 2 / line.size + 1e-30) ** -0.5
    best: tuple[float, Rule | None, list[int]] = (0.0, None, [])
    # An estimate counts a place twice where two of the tokens reach it, so the best few are checked.
    for window in dict.fromkeys([0, *np.argsort(-estimates).tolist()]):
        handicap = _ON_TOKEN if window else 1
        if estimates[window] * scale / handicap > best[0]:
            tokens, own = line.ids[kinds[window]], excess[window]
            rule = Rule(tokens[own > -np.inf].tolist(), *WINDOWS[window].tolist())
            if (score := (line.correlation(rule, firings) or 0) / handicap) > best[0]:
                best = (score, rule, tokens[own >= own[0] / 10].tolist())
    return best[1:]


def _top_tokens(line: TokenLine, firings: FeatureFirings, count: int = _TOP_TOKENS) -> Iterable[tuple[int, int]]:
    kinds = line.kinds[firings.places]
    total, fired = np.bincount(kinds, firings.values**2), np.bincount(kinds)
    top = np.argpartition(-total, min(count, len(total) - 1))[:count]
    return ((int(line.ids[kind]), int(fired[kind])) for kind in top[np.argsort(-total[top])] if fired[kind])
