"""Text and HTML that every report shares."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from veilrec.evaluation.figures import Figure
from veilrec.screen import decimals, metric_name, visible

MISSING = "\N{EN DASH}"


def number(value: Figure | float | None, spec: str = "") -> str:
    """`spec` is a format such as ".1%". By default a small value gets more decimals."""
    if value is None:
        return MISSING
    value = value.value if isinstance(value, Figure) else value
    return format(value, spec or decimals(value))


def interval(value: Figure | float | None, spec: str = "") -> str:
    """Empty for anything but a figure with an interval."""
    if not isinstance(value, Figure):
        return ""
    spec = spec or decimals(value.value or value.high)
    return f"{number(value.low, spec)} to {number(value.high, spec)}"


_TEMPLATES = Environment(
    loader=PackageLoader("veilrec.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"number": number, "interval": interval, "metric_name": metric_name}


def render(template: str, **context: Any) -> str:
    return visible(_TEMPLATES.get_template(template).render(context))
