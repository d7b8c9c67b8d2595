"""Sums and products over chosen rows of a table, for other kernels. Four rows go at a time, so their reads overlap."""

import numpy as np

from tempsae.kernels.threads import kernel


@kernel
def add_rows(out: np.ndarray, table: np.ndarray, chosen: np.ndarray, weights: np.ndarray) -> None:
    """out += weights @ table[chosen]."""
    whole = len(chosen) - len(chosen) % 4
    for a in range(0, whole, 4):
        r0, r1, r2, r3 = table[chosen[a]], table[chosen[a + 1]], table[chosen[a + 2]], table[chosen[a + 3]]
        w0, w1, w2, w3 = weights[a], weights[a + 1], weights[a + 2], weights[a + 3]
        for c in range(len(out)):
            out[c] += w0 * r0[c] + w1 * r1[c] + w2 * r2[c] + w3 * r3[c]
    for a in range(whole, len(chosen)):
        r0, w0 = table[chosen[a]], weights[a]
        for c in range(len(out)):
            out[c] += w0 * r0[c]


@kernel
def dot_rows(out: np.ndarray, table: np.ndarray, chosen: np.ndarray, vector: np.ndarray) -> None:
    """out = table[chosen] @ vector."""
    whole = len(chosen) - len(chosen) % 4
    for a in range(0, whole, 4):
        r0, r1, r2, r3 = table[chosen[a]], table[chosen[a + 1]], table[chosen[a + 2]], table[chosen[a + 3]]
        s0 = s1 = s2 = s3 = np.float32(0)
        for c in range(len(vector)):
            s0 += vector[c] * r0[c]
            s1 += vector[c] * r1[c]
            s2 += vector[c] * r2[c]
            s3 += vector[c] * r3[c]
        out[a], out[a + 1], out[a + 2], out[a + 3] = s0, s1, s2, s3
    for a in range(whole, len(chosen)):
        out[a] = dot(vector, table[chosen[a]])


@kernel
def dot(one: np.ndarray, other: np.ndarray) -> np.float32:
    total = np.float32(0)
    for c in range(len(one)):
        total += one[c] * other[c]
    return total
