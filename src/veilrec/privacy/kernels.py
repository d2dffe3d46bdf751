"""The inner loops of clipping. Rows come as values, where each user's start, and columns unless dense.

The number of blocks is a power of two.
"""

import numpy as np

from veilrec.jit import kernel


@kernel(fastmath={"reassoc"})
def block_energy(
    values: np.ndarray, starts: np.ndarray, columns: np.ndarray | None, blocks: int
) -> np.ndarray:
    energy = np.zeros((len(starts) - 1, blocks))
    for user in range(len(energy)):
        own = values[starts[user] : starts[user + 1]]
        if blocks == 1:
            total = 0.0
            for k in range(len(own)):
                total += np.float64(own[k]) ** 2
            energy[user, 0] = total
        else:
            for k in range(len(own)):
                column = k if columns is None else columns[starts[user] + k]
                energy[user, column & (blocks - 1)] += np.float64(own[k]) ** 2
    return energy


@kernel
def scale_and_truncate(
    values: np.ndarray, starts: np.ndarray, columns: np.ndarray | None, scale: np.ndarray
) -> np.ndarray:
    whole = np.empty(len(values))
    blocks = scale.shape[1]
    for user in range(len(scale)):
        own, out = values[starts[user] : starts[user + 1]], whole[starts[user] : starts[user + 1]]
        if not scale[user].any():
            out[:] = 0
        elif blocks == 1:
            factor = scale[user, 0]
            for k in range(len(own)):
                out[k] = np.trunc(own[k] * factor)
        else:
            for k in range(len(own)):
                column = k if columns is None else columns[starts[user] + k]
                out[k] = np.trunc(own[k] * scale[user, column & (blocks - 1)])
    return whole


@kernel
def write_outer(
    left: np.ndarray, right: np.ndarray, blocks: int, stride: int, start: int, out: np.ndarray
) -> None:
    columns = right.astype(np.int32)
    if blocks == len(columns) == 1:
        target = out[start : start + len(left)]
        for row in range(len(left)):
            target[row] = np.int64(np.int32(left[row])) * columns[0]
        return
    for row in range(len(left)):
        at = (row & (blocks - 1)) * stride + start + row // blocks * len(columns)
        target, factor = out[at : at + len(columns)], np.int64(np.int32(left[row]))
        for column in range(len(columns)):
            target[column] = factor * columns[column]


@kernel
def write_triangle(root: np.ndarray, out: np.ndarray) -> None:
    at = 0
    for row in range(len(root) - 1):
        later, factor = root[row + 1 :], root[row]
        target = out[at : at + len(later)]
        for column in range(len(later)):
            target[column] = factor * later[column]
        at += len(later)


@kernel(fastmath={"contract"})
def sparse_product(
    values: np.ndarray, starts: np.ndarray, columns: np.ndarray, width: int, right: np.ndarray
) -> np.ndarray:
    product = np.zeros((width, right.shape[1]))
    for user in range(len(right)):
        own = right[user]
        for k in range(starts[user], starts[user + 1]):
            target, value = product[columns[k]], values[k]
            for column in range(len(own)):
                target[column] += value * own[column]
    return product


@kernel
def sparse_gram(values: np.ndarray, starts: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    """The strict upper triangle. Each user's columns ascend."""
    gram = np.zeros((width, width))
    for user in range(len(starts) - 1):
        for first in range(starts[user], starts[user + 1]):
            target, value = gram[columns[first]], values[first]
            for second in range(first + 1, starts[user + 1]):
                target[np.uint32(columns[np.uint64(second)])] += value * values[np.uint64(second)]
    return gram
