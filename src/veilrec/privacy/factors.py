"""A device's plain report: its factors as int32, which is far shorter than their product."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from veilrec.jit import kernel
from veilrec.privacy.clipping import Bounds, Clipped
from veilrec.privacy.contribution import Rows, Shape

# Below this share of nonzero entries, a sparse product beats a dense one.
_SPARSE_BELOW = 0.1


def factor_bytes(shape: Shape) -> int:
    """The length of such a report. It is never a multiple of 8, as that of a flat vector is."""
    return 4 * (sum(rows + columns for rows, columns in shape.terms) | 1)


def pack_factors(clipped: Clipped) -> list[bytes]:
    table = np.zeros((len(clipped), factor_bytes(clipped.bounds.shape) // 4), "<i4")
    for factor, strip in zip(
        [*clipped.lefts, *clipped.rights], _strips(table, clipped.bounds.shape), strict=True
    ):
        if isinstance(factor, np.ndarray):
            strip[:] = factor
        else:
            strip[np.repeat(np.arange(len(table)), np.diff(factor.indptr)), factor.indices] = factor.data
    return [row.tobytes() for row in table]


def unpack_factors(bodies: Sequence[bytes], bounds: Bounds) -> Clipped:
    """Each body must be `factor_bytes` long."""
    terms = len(bounds.shape.terms)
    strips = _strips(np.frombuffer(b"".join(bodies), "<i4").reshape(len(bodies), -1), bounds.shape)
    # A square has no second factor, so a sender must not be able to shrink its norm with one.
    rights = [np.ones((len(bodies), 1))] if bounds.shape.square else [s.astype(float) for s in strips[terms:]]
    return Clipped(bounds, [_compact(strip) for strip in strips[:terms]], rights)


def _strips(table: np.ndarray, shape: Shape) -> list[np.ndarray]:
    """Views of each left factor, and then of each right one."""
    widths = [rows for rows, _ in shape.terms] + [columns for _, columns in shape.terms]
    return np.split(table, np.cumsum(widths), axis=1)[:-1]


def _compact(strip: np.ndarray) -> Rows:
    room = int(_SPARSE_BELOW * strip.size)
    values, columns, starts = (
        np.empty(room + 1),
        np.empty(room + 1, np.int32),
        np.zeros(len(strip) + 1, np.int32),
    )
    if not _gather_nonzero(strip, values, columns, starts):
        return strip.astype(float)
    return csr_array((values[: starts[-1]], columns[: starts[-1]], starts), strip.shape)


@kernel
def _gather_nonzero(strip: np.ndarray, values: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> bool:
    """Fill the three arrays of a CSR matrix, unless they are too short."""
    count = 0
    for user in range(len(strip)):
        row = strip[user]
        if count + len(row) >= len(columns):
            return False
        for column in range(len(row)):
            columns[np.uint64(count)] = column
            count += row[column] != 0
        for at in range(starts[user], count):
            values[at] = row[columns[at]]
        starts[user + 1] = count
    return True
