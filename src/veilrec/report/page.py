"""Text and HTML that every report shares."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from veilrec.evaluation.figures import Figure
from veilrec.screen import visible

MISSING = "\N{EN DASH}"
_NAMES = {"ndcg": "NDCG", "er": "Target's exposure"}


def number(value: Figure | float | None, spec: str = ".3f") -> str:
    """`spec` is a format such as ".1%". A figure shows its value alone."""
    if value is None:
        return MISSING
    return format(value.value if isinstance(value, Figure) else value, spec)


def interval(value: Figure | float | None, spec: str = ".3f") -> str:
    """Empty for anything but a figure with an interval."""
    return f"{number(value.low, spec)} to {number(value.high, spec)}" if isinstance(value, Figure) else ""


def metric_name(key: str) -> str:
    """ndcg@10 as NDCG@10."""
    name, at, cutoff = key.partition("@")
    return _NAMES.get(name, name.replace("_", " ").capitalize()) + at + cutoff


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
