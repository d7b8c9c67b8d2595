"""A store of the random model's activations: by `extract`, or without nnsight by a plain forward pass."""

import json
import shutil
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import tempsae
from benchmarks.gpu.inputs import CONTEXT

_SHARD_SEQUENCES = 64


def store(model: Path, text: Path, tokens: int, device: str, out: Path) -> Path:
    return (extracted if find_spec("nnsight") else by_plain_pass)(model, text, tokens, device, out)


def extracted(model: Path, text: Path, tokens: int, device: str, out: Path) -> Path:
    return tempsae.extract(model=model, data=text, tokens=tokens, context=CONTEXT, device=device, out=out).path


def by_plain_pass(model: Path, text: Path, tokens: int, device: str, out: Path) -> Path:
    """Written as docs/formats.md describes, since a store from an array has no token ids to label or rank by."""
    import safetensors.numpy
    import torch
    import xxhash
    from transformers import AutoModel, AutoTokenizer

    with text.open() as lines:
        documents = [json.loads(line)["text"] for line in islice(lines, tokens // CONTEXT)]
    ids = torch.tensor(AutoTokenizer.from_pretrained(model)(documents)["input_ids"])
    network = AutoModel.from_pretrained(model).requires_grad_(False)
    layer, width = 2 * len(network.layers) // 3, network.config.hidden_size
    network.layers, network.final_layer_norm = network.layers[: layer + 1], torch.nn.Identity()
    network.to(device)

    out.mkdir()
    shards = []
    for number, rows in enumerate(torch.arange(len(ids)).split(_SHARD_SEQUENCES)):
        hidden = network(ids[rows].to(device), use_cache=False).last_hidden_state.flatten(0, 1)
        columns = {
            "activations": hidden.half().cpu().numpy(),
            "scale": np.ones(len(hidden), np.float32),
            "tokens": ids[rows].flatten().int().numpy(),
            "mask": np.arange(len(hidden)) % CONTEXT > 0,
            "offsets": np.arange(len(rows) + 1) * CONTEXT,
            "documents": rows.numpy(),
        }
        (path := out / f"shard-00000-{number:05d}.safetensors").write_bytes(content := safetensors.numpy.save(columns))
        seal = {"bytes": len(content), "xxh128": xxhash.xxh3_128_hexdigest(content)}
        shards.append({"file": path.name, "last_document": int(rows[-1])} | seal)

    counts = {"documents": len(ids), "sequences": len(ids), "tokens": ids.numel()}
    _write(out / "part-00000.json", finished=True, **counts, digest=shards[-1]["xxh128"], shards=shards)
    site: dict[str, Any] = {"model": str(model), "revision": "unrecorded", "tokenizer": "unrecorded"}
    site |= {"layer": layer, "hook": "output", "width": width, "context": CONTEXT}
    site |= {"bos": False, "centred": False, "dtype": "float32", "stands_for": None}
    header = {"format": "tempsae-store", "format_version": 1, "settings": site | {"data": [{"name": text.name}]}}
    _write(out / "store.json", **header, parts=1, site=site, width=width, outlier_cutoff=None)
    shutil.copy(model / "tokenizer.json", out)
    return out


def _write(path: Path, **content: Any) -> None:
    path.write_text(json.dumps(content))
