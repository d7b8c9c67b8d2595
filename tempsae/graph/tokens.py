"""Which tokens each feature fires on, which tells two features of one word from two of different words."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tempsae.sequences.codes import Codes

_PRIOR = 4  # places with no firing that each token is taken to have, since a rare one predicts itself


@dataclass(frozen=True)
class FeatureTokens:
    """Each is by feature. A token's share of a feature is its share of the feature's sum of squares."""

    word: list[Hashable]  # the top token, without its case and spaces
    purity: np.ndarray  # that token's share
    rarity: np.ndarray  # the mean surprisal of its tokens in the text
    explained: np.ndarray | None  # the share of its sum of squares that the token alone predicts
    profile: sparse.csr_array  # [n, vocabulary] at unit length

    @classmethod
    def counted(cls, chunks: Iterable[Codes], n: int, piece: Callable[[int], str] | None) -> "FeatureTokens":
        """`piece` gives a token's text. Without it there are no tokens, and each feature is a word of its own."""
        if piece is None:
            return cls(list(range(n)), np.ones(n), np.ones(n), None, sparse.eye_array(n, format="csr"))
        total = sparse.csr_array((1, 2 * n + 1), dtype=np.float32)  # for each token: sums, sums of squares, its count
        for codes in chunks:
            size = max(total.shape[0], int(codes.tokens.max()) + 1)
            where = (codes.tokens, np.arange(len(codes), dtype=np.int32))
            members = sparse.csr_array((codes.fresh.astype(np.float32), where), (size, len(codes)))
            total.resize((size, 2 * n + 1))
            total += sparse.hstack(
                [members @ codes.z, members @ codes.z.power(2), members.sum(1)[:, None]], format="csr"
            )
        count, squares = total[:, [2 * n]].toarray()[:, 0] + 1, total[:, n : 2 * n].T.tocsr()
        explained = (1 / (count + _PRIOR)) @ total[:, :n].power(2) / squares.sum(1).clip(min=1e-30)
        share = sparse.diags_array(1 / squares.sum(1).clip(min=1e-30)) @ squares
        unit = sparse.diags_array(share.power(2).sum(1).clip(min=1e-30) ** -0.5) @ share
        words: list[Hashable] = [piece(token).strip().casefold() for token in share.argmax(1).ravel().tolist()]
        return cls(words, share.max(1).toarray().ravel(), share @ np.log(count.sum() / count), explained, unit.tocsr())

    def alike(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The cosine of each pair's shares."""
        return self.profile[source].multiply(self.profile[target]).sum(1)
