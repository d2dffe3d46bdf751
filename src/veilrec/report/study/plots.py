"""A study's figures: each metric against the swept setting, and the Pareto front."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from veilrec.report.plotting import COLOURS, INK, MUTED, saved, styled
from veilrec.report.study.summary import Metric, Row, Summary
from veilrec.screen import visible

_MARKERS, _DASHES = "osD^vP", ("--", ":", "-.", (0, (6, 2, 1, 2, 1, 2)))
_WIDTH, _PANEL_HEIGHT = 6.4, 3.1
_MOST_PANELS, _MOST_NAMED = 24, 24

Handles = dict[str, Any]


def figures(summary: Summary, formats: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content."""
    painters = {metric.name: partial(_against_x, summary, metric) for metric in summary.metrics}
    if summary.front:
        painters["pareto"] = partial(_pareto, summary)
    with styled():
        for name, paint in painters.items():
            canvas = _canvas(summary, paint)
            for kind in formats:
                yield f"{name}.{kind}", saved(canvas, kind)


def _canvas(summary: Summary, paint: Callable[[Axes, list[Row]], Handles]) -> Canvas:
    panels = dict(itertools.islice(summary.panels.items(), _MOST_PANELS))
    canvas = Canvas((_WIDTH, _PANEL_HEIGHT * len(panels)))
    column = canvas.subplots(len(panels), squeeze=False, gridspec_kw={"hspace": 0.45})[:, 0]
    for axes, (panel, rows) in zip(column, panels.items(), strict=True):
        handles = dict(itertools.islice(paint(axes, rows).items(), _MOST_NAMED))
        axes.set_title(textwrap.fill(": ".join(filter(None, [summary.title, panel])), 70), loc="left")
        names = [textwrap.fill(name, 32) for name in handles]
        axes.legend(handles.values(), names, loc="upper left", bbox_to_anchor=(1.01, 1))
    footnote = textwrap.fill(_footnote(summary), 135)
    place = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "top"}
    column[-1].annotate(footnote, (0, 0), (-36, -38), size=6.5, color=MUTED, **place)
    return canvas


def _footnote(summary: Summary) -> str:
    """A figure may travel without its page."""
    federated = [row for row in summary.rows if not row.reference]
    parts = ["Means over seeds, with 95% intervals."]
    parts += summary.trusts
    parts.append("Simulated with seeded noise; each point is a separate release.")
    if any(row.labels["sums"] == "direct" for row in federated):
        parts.append("Direct sums, with the protocol's bounds and noise.")
    if any(row.labels["tuned"] for row in federated):
        parts.append("Tuning on validation rows is outside epsilon.")
    if len(summary.panels) > _MOST_PANELS:
        parts.append(f"The first {_MOST_PANELS} of {len(summary.panels)} panels are shown.")
    return " ".join(parts)


def _against_x(summary: Summary, metric: Metric, axes: Axes, rows: list[Row]) -> Handles:
    placed = [row for row in rows if not (row.reference and row.settings[summary.x] is None)]
    values = {summary.x_text(row): row.settings[summary.x] for row in placed}
    places, joined = _scale(axes, values, logarithmic=summary.x == "epsilon")
    axes.set(xlabel=summary.x.replace("_", " "), ylabel=metric.title)
    handles: Handles = {}
    for name, own, style in _curves(summary, rows):
        known = [(row, figure) for row in own if (figure := row.figure(metric))]
        if known and known[0][0] not in placed:
            mean = known[0][1]
            handles[name] = axes.axhline(mean.value, **style)
            handles[name].set_marker("")
            if mean.high > mean.low:
                axes.axhspan(max(mean.low, 0), mean.high, color=style["color"], alpha=0.12, linewidth=0)
        elif known:
            points = sorted(
                (places[summary.x_text(row)], own.value, own.high - own.value) for row, own in known
            )
            x, means, radii = np.array(points).T
            if not joined:
                # Side by side, so that the intervals of one category do not hide each other.
                x += 0.4 * ((len(handles) + 0.5) / len({row.curve for row in placed}) - 0.5)
                style["linestyle"] = ""
            handles[name] = axes.errorbar(x, means, _errors(means, radii), elinewidth=0.8, **style)[0]
    if {summary.x, metric.name} == set(summary.pareto):
        front = [(places[summary.x_text(row)], row.figure(metric)) for row in rows if row in summary.front]
        if 0 < len(front) < len(placed):
            handles["Pareto front"] = _ring(axes, [(x, figure.value) for x, figure in front if figure])
    _fit_y(axes, metric, rows)
    return handles


def _pareto(summary: Summary, axes: Axes, rows: list[Row]) -> Handles:
    across, up = sorted(summary.axes, key=lambda metric: metric.name != "epsilon")
    pairs = {row: (a, b) for row in rows if (a := row.figure(across)) and (b := row.figure(up))}
    spots = {row: (a.value, b.value) for row, (a, b) in pairs.items()}
    if across.name == "epsilon":
        places, _ = _scale(axes, {f"{x:g}": x for x, _ in spots.values()}, logarithmic=True)
        spots = {row: (places[f"{x:g}"], y) for row, (x, y) in spots.items()}
    axes.set(xlabel=across.title, ylabel=up.title)
    handles: Handles = {}
    for name, own, style in _curves(summary, rows):
        if drawn := [row for row in own if row in spots]:
            x, y = np.array([spots[row] for row in drawn]).T
            wide, tall = np.array([[own.high - own.value for own in pairs[row]] for row in drawn]).T
            style["linestyle"] = ""
            bars = axes.errorbar(x, y, _errors(y, tall), _errors(x, wide), elinewidth=0.8, **style)
            handles[name] = bars[0]
    if front := sorted(spots[row] for row in spots if row in summary.front):
        steps = "steps-post" if across.better < 0 else "steps-pre"
        axes.plot(*zip(*front, strict=True), color=INK, linewidth=0.7, drawstyle=steps, zorder=1)
        handles["Pareto front"] = _ring(axes, front)
    return handles


def _scale(axes: Axes, values: dict[str, Any], *, logarithmic: bool) -> tuple[dict[str, float], bool]:
    """Sets up the x axis. Returns the place of each value, and whether a line may join them."""
    numbers = {text: value for text, value in values.items() if type(value) in (int, float)}
    if len(numbers) < len(values):
        places: dict[str, float] = {text: place for place, text in enumerate(values)}
        axes.set_xlim(-0.5, len(places) - 0.5)
    else:
        finite = [value for value in numbers.values() if math.isfinite(value)] or [1]
        places = {
            text: min(value, 3 * max(finite)) if value > 0 else value for text, value in numbers.items()
        }
        if logarithmic or 0 < 20 * min(finite) <= max(finite):
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
    names = ["\N{INFINITY}" if text == "inf" else visible(text) for text in places]
    axes.set_xticks(list(places.values()), [textwrap.fill(name, max(8, 60 // len(names))) for name in names])
    return places, len(numbers) >= len(values) - 1 and bool(numbers)


def _curves(summary: Summary, rows: list[Row]) -> Iterator[tuple[str, list[Row], dict[str, Any]]]:
    """A curve looks the same in every panel and figure."""
    everything = list(dict.fromkeys((row.reference, row.curve) for row in summary.rows))
    for (reference, name), own in itertools.groupby(rows, lambda row: (row.reference, row.curve)):
        place = [curve for kind, curve in everything if kind == reference].index(name)
        style: dict[str, Any] = {"marker": _MARKERS[place % len(_MARKERS)], "markersize": 4}
        if reference:
            style |= {"color": MUTED, "linestyle": _DASHES[place % len(_DASHES)], "linewidth": 1}
        else:
            style |= {"color": COLOURS[place % len(COLOURS)], "linewidth": 1.5}
        central = reference and name not in ("local-only", "random")
        yield (f"{name} (central, not private)" if central else name), list(own), style


def _errors(means: np.ndarray, radii: np.ndarray) -> list[np.ndarray]:
    """Lengths below and above. No metric is negative, though Student's interval can be."""
    radii = np.nan_to_num(radii)
    return [np.minimum(radii, means.clip(min=0)), radii]


def _ring(axes: Axes, spots: list[tuple[float, float]]) -> Any:
    x, y = zip(*spots, strict=True)
    return axes.scatter(x, y, 90, facecolors="none", edgecolors=INK, linewidths=0.7, zorder=3)


def _fit_y(axes: Axes, metric: Metric, rows: list[Row]) -> None:
    means = [figure.value for row in rows if (figure := row.figure(metric))]
    if metric.logarithmic and means and 0 < 20 * min(means) < max(means):
        axes.set_yscale("log")
        axes.set_ylim(min(means) / 2, max(means) * 2)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_locator(NullLocator())
