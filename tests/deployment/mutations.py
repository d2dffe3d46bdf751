"""Hypothesis strategies that spoil a valid message a little."""

import numpy as np
from hypothesis import strategies as st

_ODD_VALUES = [
    *(None, True, 0, 1, -1, 2**31, 2**63, 10**30, 0.5, 1e-300, 1e300, float("inf"), float("nan")),
    *("", "00", "x" * 200, "\ud800", [], [[]], [1], {}, {"$array": "json"}),
]


@st.composite
def spliced(draw, content):
    """`content` with a few bytes replaced, dropped or added, or cut short."""
    at, dropped = draw(st.integers(0, len(content))), draw(st.sampled_from([0, 1, 1, 2, 8, len(content)]))
    return content[:at] + draw(st.binary(max_size=2)) + content[at + dropped :]


@st.composite
def altered(draw, value):
    """A tree of JSON values and arrays with one part replaced, dropped or repeated."""
    if not (path := draw(st.sampled_from(list(_paths(value))))):
        return draw(st.sampled_from(_ODD_VALUES))
    return _altered_at(draw, value, path)


def _paths(value):
    yield ()
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 2)):
            yield from ((key, *rest) for rest in _paths(value[key]))


def _altered_at(draw, value, path):
    (key, *rest), changed = path, value.copy()
    if rest:
        changed[key] = _altered_at(draw, value[key], rest)
    elif draw(st.integers(0, 7)) == 7:
        del changed[key]
    else:
        changed[key] = draw(st.one_of(*map(st.sampled_from, filter(None, [_like(value[key]), _ODD_VALUES]))))
    return changed


def _like(value):
    if isinstance(value, np.ndarray):
        extremes = [np.full_like(value, end) for end in (0, 127)] + [value.astype(np.int64) - 2**40]
        return [value[:0], value[1:], value[::-1], value[None], value.astype(np.float16), *extremes]
    return [value * 2, value[:-1], value[::-1]] if isinstance(value, str | list) else []
