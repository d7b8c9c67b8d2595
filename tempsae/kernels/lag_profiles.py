"""For chosen pairs of features, the sum of z_t[source] z_{t + delta}[target] at each delta from -reach to reach.

The codes come by feature, at places that leave `reach` blanks round every sequence, so no window needs a check.
"""

import numpy as np
from scipy import sparse

from tempsae.kernels.threads import kernel, spread


def lag_profiles(z: sparse.csc_array, source: np.ndarray, target: np.ndarray, reach: int) -> np.ndarray:
    """[pairs, 2 reach + 1]. Each pair costs a window for each firing of its rarer feature."""
    count = np.diff(z.indptr)
    swapped = count[source] > count[target]
    rare, common = np.where(swapped, target, source), np.where(swapped, source, target)
    order = np.argsort(common, kind="stable")
    found = np.zeros((len(order), 2 * reach + 1), np.float32)
    spread(_add, len(order), z.indptr, z.indices, z.data, z.shape[0], rare, common, order, found, pieces=16)
    return np.where(swapped[:, None], found[:, ::-1], found)


def lag_profiles_plain(z: sparse.csc_array, source: np.ndarray, target: np.ndarray, reach: int) -> np.ndarray:
    x, y = z[:, source].toarray(), z[:, target].toarray()
    return np.stack([(x * np.roll(y, -delta, 0)).sum(0) for delta in range(-reach, reach + 1)], axis=1)


@kernel
def _add(
    start: int,
    stop: int,
    starts: np.ndarray,
    places: np.ndarray,
    values: np.ndarray,
    length: int,
    rare: np.ndarray,
    common: np.ndarray,
    order: np.ndarray,
    out: np.ndarray,
) -> None:
    width = out.shape[1]
    column, held = np.zeros(length, np.float32), 0  # the commoner feature, dense
    for number in range(start, stop):
        pair = order[number]
        if number == start or common[pair] != held:
            column[places[starts[held] : starts[held + 1]]] = 0
            held = common[pair]
            column[places[starts[held] : starts[held + 1]]] = values[starts[held] : starts[held + 1]]
        total = out[pair]
        for entry in range(starts[rare[pair]], starts[rare[pair] + 1]):
            window, value = column[places[entry] - width // 2 :], values[entry]
            for delta in range(width):
                total[delta] += value * window[delta]
