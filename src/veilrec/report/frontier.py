"""The health agents' frontier, as text and as SVG plots."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from veilrec.privacy.guarantee import sentence
from veilrec.report.page import number
from veilrec.report.plotting import COLOURS, MUTED, saved, styled
from veilrec.screen import table

_NAMES = {"reward": "reward", "average": "average health", "cvar": "CVaR"}
_LINES: dict[str, dict[str, Any]] = {
    "reward": {"color": MUTED, "marker": "*", "markersize": 10, "linestyle": ""},
    "average": {"color": COLOURS[1], "marker": "s", "markersize": 4},
    "cvar": {"color": COLOURS[0], "marker": "o", "markersize": 4},
}
_PANELS_ACROSS = 5
_LABEL_SPACING = 0.02


def frontier_text(result: Mapping[str, Any]) -> str:
    columns = {"reward": "reward", "mean_risk": "mean risk", "var": "VaR", "cvar": "CVaR"}
    rows = [
        [_NAMES[point["agent"]], f"{point['lambda']:g}", *(number(point[key]) for key in columns)]
        for point in result["agents"]
    ]
    unknown = result["environment"]["unknown_risk"]
    lines = table([["agent", "lambda", *columns.values()], *rows])
    lines += [_finding(result), f"Unknown risk: {unknown['rule']} ({unknown['items']:,} items)."]
    return "\n".join([*lines, *_caveats(result)])


def frontier_svg(result: Mapping[str, Any]) -> bytes:
    with styled():
        figure = Figure((7.5, 5.5), layout="constrained")
        axes = figure.subplots()
        for kind, points in _by_kind(result).items():
            places = [(point["reward"], point["cvar"]) for point in points]
            axes.plot(*zip(*places, strict=True), label=f"{_NAMES[kind]} agent", **_LINES[kind])
            if kind != "reward":
                _label(axes, points, kind)
        axes.set(xlabel="Reward: the share of items liked", ylabel=_cvar_title(result), ylim=(0, None))
        axes.set_title(textwrap.fill(_finding(result), 95), loc="left", fontsize=9.5)
        axes.legend(title="Points are labelled with λ", alignment="left")
        figure.suptitle("Reward against the risk of the worst-off users", fontweight="bold")
        return _svg(figure, result)


def user_types_svg(result: Mapping[str, Any]) -> bytes:
    """A panel for each favourite genre: what its users give up as everyone's CVaR comes down."""
    types = result["environment"]["types"]
    genres = sorted(result["agents"][0]["by_type"], key=lambda genre: -types[genre]["item_risk"])
    rows, columns = max(1, math.ceil(len(genres) / _PANELS_ACROSS)), _PANELS_ACROSS
    with styled():
        figure = Figure((12, 1.6 + 2.4 * rows), layout="constrained")
        body = figure.add_subfigure(figure.add_gridspec()[0])
        for place, genre in enumerate(genres):
            axes = body.add_subplot(rows, columns, place + 1, xlim=(0, 1), ylim=(-0.03, 1.03))
            for kind, points in _by_kind(result).items():
                rewards = [point["by_type"][genre]["reward"] for point in points]
                axes.plot([point["cvar"] for point in points], rewards, label=_NAMES[kind], **_LINES[kind])
            about = f"{types[genre]['users']:,} users, item risk {types[genre]['item_risk']:.2f}"
            axes.set_title(f"{genre[:28]}\n{about}", fontsize=9.5)
            if not place:
                figure.legend(loc="outside upper right", ncols=len(_LINES))
        body.supxlabel(f"{_cvar_title(result)}, over all users", fontsize=10)
        body.supylabel("Reward of this type of user", fontsize=10)
        figure.suptitle("Who pays for a lower CVaR, by favourite genre", x=0.01, ha="left", fontweight="bold")
        return _svg(figure, result)


def _by_kind(result: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    return {kind: [point for point in result["agents"] if point["agent"] == kind] for kind in _NAMES}


def _label(axes: Axes, points: list[dict[str, Any]], kind: str) -> None:
    """Points that nearly coincide share a label."""
    labels: dict[tuple[float, float], list[str]] = {}
    for point in points:
        place = point["reward"], point["cvar"]
        near = next((other for other in labels if math.dist(place, other) < _LABEL_SPACING), place)
        labels.setdefault(near, []).append(f"{point['lambda']:g}")
    offset, side = ((-4, 5), "right") if kind == "average" else ((5, -9), "left")
    style = {"textcoords": "offset points", "ha": side, "size": 8, "color": _LINES[kind]["color"]}
    for place, weights in labels.items():
        axes.annotate(", ".join(weights), place, offset, **style)


def _cvar_title(result: Mapping[str, Any]) -> str:
    return f"CVaR at {result['settings']['alpha']:g}"


def _finding(result: Mapping[str, Any]) -> str:
    found = result["at_equal_reward"]
    if found is None:
        return "The two frontiers cannot be compared at equal reward; try more lambdas."
    change, (low, *_, high) = found["mean_reduction"], found["rewards"]
    return (
        f"At equal reward, from {low:.2f} to {high:.2f}, the CVaR "
        f"agent's CVaR is on average {abs(change):.1%} {'below' if change > 0 else 'above'} "
        "the average-health agent's."
    )


def _caveats(result: Mapping[str, Any]) -> list[str]:
    privacy = result["privacy"]
    return [
        f"Privacy of all the agents together: {sentence(privacy)}."
        if privacy
        else "NOT PRIVATE: the agents were trained centrally; --epsilon trains them through the private sum.",
        f"These figures are {result['evaluation']}.",
        *(["The data is synthetic."] if result["data"]["synthetic"] else []),
    ]


def _svg(figure: Figure, result: Mapping[str, Any]) -> bytes:
    footer = textwrap.fill(" ".join(_caveats(result)), round(16 * figure.get_figwidth()))
    figure.supxlabel(footer, fontsize=7.5, color=MUTED)
    return saved(figure)


PLOTS = {"frontier.svg": frontier_svg, "user-types.svg": user_types_svg}
