"""The look that all plots share, and their files."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text

from veilrec.screen import visible

INK, MUTED = "#1b2330", "#596577"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_STYLE: dict[Any, Any] = {
    # Names from data and study files are text, whatever dollar signs they hold.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "veilrec",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8ebf0",
    "legend.frameon": False,
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@contextmanager
def styled() -> Iterator[None]:
    """Figures are drawn and saved inside this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # An SVG's viewer draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def saved(figure: Figure, kind: str = "svg") -> bytes:
    """The same figure always gives the same bytes."""
    content = io.BytesIO()
    for label in figure.findobj(Text):
        label.set_text(visible(label.get_text()))
    figure.savefig(content, format=kind, metadata=_UNDATED[kind], bbox_inches="tight")
    return content.getvalue()
