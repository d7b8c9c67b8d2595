"""Filling a store from a [sequences, positions, width] array. Every position counts, and stays float32."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
import xxhash

from tempsae.artifacts import capacity
from tempsae.base import progress
from tempsae.base.errors import InputError
from tempsae.store.writer import writing

_SHARD_BYTES = 1 << 25
_LARGEST_INTEGER = 4096  # as 16 bits, any float above 0.0005 is larger


class ArrayFile:
    """An array on disk, read a shard at a time. Opening it checks every value."""

    def __init__(self, path: Path) -> None:
        self._array = _open(path)
        shape = tuple(self._array.shape)
        if len(shape) != 3 or 0 in shape:
            raise InputError(f"{path} has shape {list(shape)}. Save it as [sequences, positions, width].")
        self.sequences, self.positions, self.width = shape
        self._step = max(1, _SHARD_BYTES // (4 * self.positions * self.width))
        digest = xxhash.xxh3_64()
        for start in range(0, self.sequences, self._step):
            block = self._block(start)
            if not np.isfinite(block).all():
                sequence, position, _ = np.argwhere(~np.isfinite(block))[0]
                raise InputError(
                    f"{path} has an inf or a NaN (as float32) in sequence {start + sequence}, position {position}. "
                    "Remove or repair that sequence."
                )
            if kind := _coded_type(self._array, block):
                raise InputError(
                    f"{path} holds integers ({kind}), which look like bit patterns or codes and not activations. If "
                    "they are bfloat16's bits, save torch.from_numpy(array.astype('int16')).view(torch.bfloat16)"
                    ".float(). If they are the true values, save them as float32."
                )
            digest.update(block.data)
        self.settings = {"shape": list(shape), "content": digest.hexdigest()}

    def _block(self, start: int) -> np.ndarray:
        block = self._array[start : start + self._step]
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(block.float() if isinstance(block, torch.Tensor) else block, np.float32)

    def write(self, folder: Path, overwrite: bool) -> float | None:
        """Write or finish the store. Returns tokens a second, or None if there was nothing to do."""

        def describe() -> tuple[None, int, None]:
            needed = self.sequences * self.positions * (4 * self.width + 5)
            capacity.need_disk(folder, needed, "Choose another --out.")
            progress.note(f"The store needs {capacity.size(needed)} of disk in {folder}.")
            return None, self.width, None

        with writing(folder, self.settings, (0, 1), overwrite, describe) as part:
            if part is None or part.record.finished:
                return None
            first, started = part.record.sequences, time.perf_counter()
            for start in range(first, self.sequences, self._step):
                block = self._block(start)
                rows = len(block) * self.positions
                columns = {
                    "activations": block.reshape(rows, self.width),
                    "tokens": np.zeros(rows, np.int32),
                    "mask": np.ones(rows, bool),
                }
                documents = np.arange(start, start + len(block))
                part.add(columns, np.full(len(block), self.positions), documents, str(self.settings["content"]))
                progress.step("Storing", start + len(block), self.sequences)
            part.finish()
        return (self.sequences - first) * self.positions / (time.perf_counter() - started)


def _coded_type(array: Any, block: np.ndarray) -> str | None:
    """NumPy lacks bfloat16 and float8, so they are often saved as integers, and so are quantised values."""
    kind = str(getattr(array.dtype, "name", array.dtype)).removeprefix("torch.")
    return kind if "int" in kind and (array.dtype.itemsize <= 2 or np.abs(block).max() > _LARGEST_INTEGER) else None


def _open(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"--from-array {path} is not a file. Check the path.")
    try:
        if path.suffix.lower() == ".npy":
            array = np.lib.format.open_memmap(path, "r")
            if array.dtype.kind not in "fiub":
                hint = ", which is how NumPy saves bfloat16: convert it to float32" if array.dtype == "V2" else ""
                raise ValueError(f"its type is {array.dtype}{hint}")
            return array
        if path.suffix.lower() == ".safetensors":
            with safetensors.safe_open(path, "pt") as tensors:
                names = list(tensors.keys())
                if len(names) != 1 and "activations" not in names:
                    raise ValueError(f"it holds {names}, and none is called 'activations'")
                tensor = tensors.get_tensor(names[0] if len(names) == 1 else "activations")
            if tensor.is_complex():
                raise ValueError(f"its type is {tensor.dtype}")
            return tensor
        raise ValueError("its name ends in neither .npy nor .safetensors")
    except (ValueError, EOFError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{path} cannot be read as an array of real numbers: {error}. Save one with numpy.save or safetensors."
        ) from error
