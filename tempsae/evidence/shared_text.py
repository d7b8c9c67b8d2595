"""Two runs' codes on the text that both of them read, row for row. It needs neither model.

1. Each document is spelled out, and those with the same letters in both runs are shared. Tokenizers compose accents,
   fold case and change spaces in their own ways, so those do not count.
2. A shared document is cut wherever both runs end a token. With one tokenizer, each piece is a token.
3. A feature's activation on a piece is its sum over the piece's tokens. A piece with a masked token is left out.
"""

import re
import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash
from scipy import sparse

from tempsae.base.errors import InputError
from tempsae.lm.vocabulary import FILE, Vocabulary
from tempsae.runs.folder import Run

MOST_TOKENS = 500_000
FEWEST_PIECES = 1000  # with fewer, two rare features can correlate by luck
_ENTRIES = 16_000_000  # of codes, held at once
_BYTE = re.compile(rb"<0x([0-9A-F]{2})>")
_MARKS = ("M", "Cc", "Cf", "Cs", "Z")  # Unicode's categories. Cs is a byte of a character that is cut
_LETTER = 1 << 20  # a place in a text is this for each letter, and 1 for each mark since the last letter


class Shared(NamedTuple):
    own: sparse.csr_array  # [pieces, nodes]
    other: sparse.csr_array
    stretch: float  # the other run's tokens for each of this one's
    held_out: np.ndarray  # [pieces] whether both runs held it out


class _Reading:
    """A run's held-out and then its training tokens in one line, and where each document lies in it."""

    def __init__(self, run: Run, by_ids: bool) -> None:
        self._parts = (run.held_out_codes, run.training_codes)
        chunks = [
            (codes.tokens.copy(), codes.position.copy(), codes.mask.copy(), 2 * codes.document + number)
            for number, part in enumerate(self._parts)
            for codes in part
        ]
        self._tokens, position, self.mask, document = map(np.concatenate, zip(*chunks, strict=True))
        self.held_out = document % 2 == 0
        self._spellings = None if by_ids else _spellings(run, np.unique(self._tokens))
        is_text = position >= (run.site.opening_length if run.site else 0)

        self.documents: dict[tuple[int, int], np.ndarray] = {}
        for rows in np.split(np.arange(len(document)), np.flatnonzero(np.diff(document)) + 1):
            number, rows = int(document[rows[0]]) // 2, rows[is_text[rows]]
            content = xxhash.xxh3_64_intdigest(self._content(rows))
            self.documents[content, 0 if run.site else number] = rows  # an array has only a number and a length

    def _content(self, rows: np.ndarray) -> bytes:
        if self._spellings is None:
            return self._tokens[rows].astype(np.int32).tobytes()
        text = b"".join(self._spellings[self._tokens[rows]]).decode(errors="surrogateescape")
        return text.translate({ord(one): _parts(one)[0] for one in set(text)}).encode()

    def ends(self, rows: np.ndarray) -> np.ndarray:
        """The place at which each of a document's tokens ends. One that ends inside a character ends before it."""
        if self._spellings is None:
            return np.arange(1, len(rows) + 1)
        spelled = self._spellings[self._tokens[rows]]
        places, sizes = [0], []
        for character in b"".join(spelled).decode(errors="surrogateescape"):
            letters, marks = _parts(character)
            start = (places[-1] // _LETTER + len(letters)) * _LETTER if letters else places[-1]
            places.append(start + marks)
            sizes.append(len(character.encode(errors="surrogateescape")))
        return np.array(places)[np.searchsorted(np.cumsum(sizes), np.cumsum(list(map(len, spelled))), "right")]

    def codes(self, piece: np.ndarray, pieces: int, nodes: np.ndarray | None = None) -> sparse.csr_array:
        """Summed over each piece. `piece` is each token's, or -1."""
        taken, start = [], 0
        for part in self._parts:
            for codes in part:
                z = codes.z[np.flatnonzero(piece[start : start + len(codes)] >= 0)]
                taken.append(z if nodes is None else z[:, nodes])
                start += len(codes)
        own = piece[piece >= 0].astype(np.int32)
        where = (own, np.arange(len(own), dtype=np.int32))
        members = sparse.csr_array((np.ones(len(own), np.float32), where), (pieces, len(own)))
        return members @ sparse.vstack(taken, format="csr")


@cache
def _parts(character: str) -> tuple[str, int]:
    """Its letters in one case, and its number of marks: accents, line ends and controls. A space has neither."""
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold()).replace(" ", "")
    letters = "".join(part for part in parts if not unicodedata.category(part).startswith(_MARKS))
    return letters, len(parts) - len(letters)


def _spellings(run: Run, ids: np.ndarray) -> np.ndarray:
    """The bytes of each of these tokens, by its id."""
    vocabulary, spellings = Vocabulary(run.path, run.require_site("compare")), np.empty(ids.max() + 1, object)
    for token in ids.tolist():
        spelled = vocabulary.spelled(token).encode()
        spellings[token] = _BYTE.sub(lambda found: bytes.fromhex(found[1].decode()), spelled)
    return spellings


def _share_a_tokenizer(run: Run, other: Run) -> bool:
    """One vocabulary is not enough, since it may come with other rules for the text."""
    assert run.site and other.site
    same_rules = run.manifest.files.get(FILE) == other.manifest.files.get(FILE)
    return same_rules and run.site.tokenizer == other.site.tokenizer


def shared_codes(run: Run, other: Run, nodes: np.ndarray | None = None) -> Shared:
    """Of this run's `nodes`, or of them all."""
    by_ids = not (run.site and other.site) or _share_a_tokenizer(run, other)
    readings = _Reading(run, by_ids), _Reading(other, by_ids)
    most = min(MOST_TOKENS, _ENTRIES / max(run.manifest.quality.l0, other.manifest.quality.l0, 1))

    piece = [np.full(len(reading.mask), -1) for reading in readings]
    pieces, tokens = 0, np.zeros(2)
    for key in readings[1].documents:
        if key not in readings[0].documents or tokens.max() >= most:
            continue
        rows = [reading.documents[key] for reading in readings]
        ends = [reading.ends(own) for reading, own in zip(readings, rows, strict=True)]
        cuts = np.intersect1d(ends[0][ends[0] > 0], ends[1])[: max(int(most), FEWEST_PIECES)]
        for side in (0, 1):
            # A token of spaces, or of a character's first bytes, has no size. It goes with the token after it.
            place = np.searchsorted(cuts, ends[side] + (np.diff(ends[side], prepend=0) == 0))
            piece[side][rows[side]] = np.where(place < len(cuts), pieces + place, -1)
            tokens[side] += np.count_nonzero(place < len(cuts))
        pieces += len(cuts)

    used, held_out = np.ones((2, pieces), bool)
    for own, reading in zip(piece, readings, strict=True):
        used[own[(own >= 0) & ~reading.mask]] = False
        held_out[own[(own >= 0) & ~reading.held_out]] = False
    if (count := int(used.sum())) < FEWEST_PIECES:
        raise InputError(
            f"{run.path} and {other.path} share {f'only {count} tokens of' if count else 'no'} text, so their features "
            "cannot be matched. Train both on the same --data, or on arrays with the same sequences."
        )
    kept = np.flatnonzero(used)
    own, theirs = readings[0].codes(piece[0], pieces, nodes), readings[1].codes(piece[1], pieces)
    return Shared(own[kept], theirs[kept], tokens[1] / tokens[0], held_out[kept])
