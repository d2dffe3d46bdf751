"""Self-contained HTML pages. A template extends page.html.j2, and everything put into it is escaped."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from veilrec.report.text import interval, metric_name, number
from veilrec.screen import visible


def render(template: str, **context: Any) -> str:
    return visible(_environment().get_template(template).render(context))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("veilrec.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "interval": interval, "metric_name": metric_name}
    return environment
