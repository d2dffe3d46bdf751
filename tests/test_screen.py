"""What the command's output does with a user's text, on a terminal, in a pipe and in a file."""

import contextlib
import csv
import io
import os
import re
import subprocess
import sys
import unicodedata
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import veilrec
from veilrec.client.lists import csv_text
from veilrec.errors import DataError
from veilrec.screen import visible

pty, resource = pytest.importorskip("pty"), pytest.importorskip("resource")

NASTY, SHOWN = "a\x1b]0;title\x07\x9b2Jz", r"a\x1b]0;title\x07\x9b2Jz"
TITLE = "Zażółć gęślą jaźń"
RECOMMEND = ("recommend", "run", "--history", "mine.csv", "--top", "50")


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    ids = [NASTY, *(f"i{number}" for number in range(11))]
    rows = [f"u{user},{ids[(user + step) % 12]}" for user in range(40) for step in range(4)]
    with contextlib.chdir(tmp_path_factory.mktemp("screen")):
        Path("all.csv").write_text("\n".join(["user,item", *rows]), "utf-8")
        Path("items.csv").write_text("\n".join(["item,title", *(f"{own},{TITLE}" for own in ids)]), "utf-8")
        Path("mine.csv").write_text("user,item\nme,i5\n")
        veilrec.train("all.csv", "run", items="items.csv", aggregation="plain", workers=1, quiet=True)
        yield


def command(*words, variables=(), **streams):
    environment = os.environ | {"TERM": "xterm", "PYTHONUNBUFFERED": "", **dict(variables)}
    return subprocess.Popen([sys.executable, "-m", "veilrec", *words], env=environment, **streams)


def on_a_terminal(*words):
    screen, device = pty.openpty()
    shown = b""
    with command(*words, stdout=device, stderr=device), open(screen, "rb", 0) as reader:  # noqa: PTH123
        os.close(device)
        with contextlib.suppress(OSError):
            while part := reader.read(1 << 16):
                shown += part
    return shown.decode()


@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(exclude_categories=())))
def test_visible_text_has_no_controls_and_fits_in_xml(text):
    shown = visible(text)
    assert {own for own in shown if unicodedata.category(own) in ("Cc", "Cs")} <= set("\t\n")
    assert ElementTree.fromstring(f"<a>.{escape(shown)}</a>").text == f".{shown}"
    assert shown == text or not text.isprintable()


def test_an_error_in_python_spells_controls_out():
    assert str(DataError(f"no item {NASTY}")) == f"no item {SHOWN}"


@pytest.mark.parametrize(
    "words",
    [
        RECOMMEND,
        ("recommend", NASTY),
        ("recommend", "run", NASTY),
        (f"--{NASTY}",),
        ("train", f"{NASTY}.csv", "--out", NASTY + "2", "--aggregation", "plain", "--workers", "1"),
    ],
    ids=["list", "error", "argument", "option", "progress"],
)
def test_a_terminal_gets_the_commands_escapes_and_none_of_the_users(words):
    if words[0] == "train":
        Path(words[1]).hardlink_to("all.csv")
    shown = on_a_terminal(*words)
    assert SHOWN in re.sub(r"\x1b\[[\d;]*m", "", shown)
    assert not any(control in shown for control in ("\x1b]", "\x07", "\x9b"))
    assert r"\x1b[" not in shown
    assert "\x1b[" in shown or words[0] != "train"


def test_a_file_gets_exact_ids_in_utf8_whatever_the_locale():
    with Path("lists.csv").open("wb") as file:
        assert command(*RECOMMEND, variables={"PYTHONIOENCODING": "cp1252"}, stdout=file).wait() == 0
    lists = pl.read_csv("lists.csv")
    assert NASTY in lists["item"] and set(lists["title"]) == {TITLE}


def test_a_pipe_is_treated_as_a_screen():
    variables = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    lists = pl.read_csv(command(*RECOMMEND, variables=variables, stdout=subprocess.PIPE).communicate()[0])
    assert SHOWN in lists["item"] and set(lists["title"]) == {TITLE}


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_is_cut_short_is_an_error(unbuffered):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    variables = {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
    with Path("short.csv").open("wb") as file:
        started = command(
            *RECOMMEND, "--quiet", variables=variables, stdout=file, stderr=subprocess.PIPE, preexec_fn=limit
        )
        (line,) = started.communicate()[1].decode().splitlines()
    assert started.returncode == 1 and line.startswith("error:") and "File too large" in line


def cells(columns):
    return list(csv.reader(io.StringIO(csv_text(pl.DataFrame(columns)), newline="")))


@pytest.mark.parametrize(
    "text",
    ["+1+1", "-2+3", "-2-3", "+2*A1", "-1\n+1", "=1", "@SUM(A1)", "-a|b!c", " =1", "\t+1", "\r-1", "\uff1d1"],
)
def test_a_formula_is_text_in_every_column_and_in_the_header(text):
    guarded = f"'{text}"
    assert cells({"item": [text], text: [text]}) == [["item", guarded], [guarded, guarded]]


def test_plain_ids_and_numbers_are_left_alone():
    ids = ["-5", "-1.5", "+4915112345", "-a1", "@ada", "1+1", "a=b", "007"]
    written = cells({"user": [*ids, "=1", None], "score": -0.5})
    assert written[1:] == [[own, "-0.5"] for own in [*ids, "'=1", ""]]
