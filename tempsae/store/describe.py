"""What `info` says of a store."""

from pathlib import Path
from typing import Any

from tempsae.store import masked
from tempsae.store.manifest import group_sizes, read_manifest, read_parts
from tempsae.store.reader import Store


def describe_store(folder: Path, verify: bool) -> tuple[bool, dict[str, Any]]:
    """Whether it is finished, and the details."""
    parts, missing = read_parts(folder, manifest := read_manifest(folder))
    details = {**manifest.settings, "width": manifest.width, "outlier_cutoff": manifest.outlier_cutoff}
    details |= {key: sum(getattr(part, key) for part in parts) for key in ("documents", "sequences", "tokens")}
    details["bytes"] = sum(shard.bytes for part in parts for shard in part.shards)
    if counts := masked.total(folder, manifest, parts):
        details["masked"] = counts
    if sizes := group_sizes(parts):
        details["documents_by_group"] = sizes
    if missing:
        return False, details | {"unfinished_shares": [f"{index}/{manifest.parts}" for index in missing]}
    store = Store(folder)
    if verify:
        _ = store.index
    return True, details
