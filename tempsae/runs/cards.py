"""`features.json`: a card for every live feature. `probe` writes it once, and it serves every selection."""

from msgspec import Struct

from tempsae.artifacts import files
from tempsae.edges import FeatureCard
from tempsae.runs.folder import Run

FILE = "features.json"


class _Record(Struct):
    run: str  # its identity
    features: list[FeatureCard]


def read_cards(run: Run) -> dict[int, FeatureCard]:
    """Empty until `probe` has run."""
    if not (path := files.inside(run.path, FILE)).exists():
        return {}
    record = files.read_record(path, _Record)
    return {card.id: card for card in record.features} if record.run == run.identity else {}


def write_cards(run: Run, cards: list[FeatureCard]) -> None:
    files.write_bytes(files.inside(run.path, FILE), files.to_json(_Record(run.identity, cards)).encode())
