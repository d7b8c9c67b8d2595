import numpy as np
import pytest

from tempsae.kernels import file_ranges


def test_the_kernel_reads_every_range_itself_and_a_failure_is_named(tmp_path, monkeypatch):
    paths, room = [tmp_path / "a", tmp_path / "é, a longer name"], np.zeros(5, np.uint8)
    for path, content in zip(paths, (b"abcdef", b"uvwxyz"), strict=True):
        path.write_bytes(content)
    paths, at = list(map(bytes, paths)), room.ctypes.data
    with monkeypatch.context() as patch:
        patch.setattr(file_ranges, "open", None, raising=False)
        file_ranges.read_ranges(paths, np.array([[0, 4, at, 2], [0, 0, at + 4, 1], [1, 1, at + 2, 2]]))
    assert room.tobytes() == b"efvwa"
    with pytest.raises(EOFError):
        file_ranges.read_ranges(paths, np.array([[0, 4, at, 3]]))
    with pytest.raises(FileNotFoundError):
        file_ranges.read_ranges([bytes(tmp_path / "gone")], np.array([[0, 0, at, 1]]))
