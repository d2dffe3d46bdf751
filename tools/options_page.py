"""Writes docs/reference/options.md from the commands, whose options come from the settings classes."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import click
import typer

from veilrec.cli import app

PAGE = Path(__file__).parents[1] / "docs/reference/options.md"
INTRODUCTION = """<!-- Written by tools/options_page.py. Change the settings classes, and run it again. -->
# Options

Every command, and then the groups of options that commands share. `veilrec COMMAND --help` shows the same.
`--min-rating 4` is `min_rating=4` in [Python](api.md), and
`min_rating = 4` in a [settings file](data.md#settings-files).
"""


def commands(command: click.Command, name: str) -> Iterator[tuple[str, click.Command]]:
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def label(parameter: click.Parameter) -> str:
    return f"`{parameter.opts[0] if isinstance(parameter, click.Option) else parameter.human_readable_name}`"


def row(parameter: click.Parameter) -> str:
    text = " ".join((getattr(parameter, "help", None) or "").split())
    if parameter.default:
        text += f" Default: {parameter.default}."
    return f"| {label(parameter)} | {text.strip().replace('|', '&#124;')} |"


def table(rows: list[str]) -> str:
    return "\n".join(["| Name | Meaning |", "|---|---|", *rows, ""]) if rows else ""


def panel(parameter: click.Parameter) -> str:
    return (getattr(parameter, "rich_help_panel", None) or "").rstrip(".")


def page() -> str:
    found = dict(commands(typer.main.get_command(app), "veilrec"))
    shared: dict[str, dict[str, str]] = {}
    for command in found.values():
        for parameter in filter(panel, command.params):
            shared.setdefault(panel(parameter), {}).setdefault(label(parameter), row(parameter))

    parts = [INTRODUCTION, "## Commands\n"]
    for name, command in found.items():
        own = [row(parameter) for parameter in command.params if not panel(parameter)]
        groups = []
        for title, members in groupby(sorted(filter(panel, command.params), key=panel), panel):
            rows = {label(member): row(member) for member in members}
            missing = [option for option in shared[title] if option not in rows]
            if 2 * len(missing) >= len(shared[title]):
                own += rows.values()
                continue
            own += [text for option, text in rows.items() if text != shared[title][option]]
            anchor = "".join(c for c in title.lower().replace(" ", "-") if c.isalnum() or c == "-")
            groups.append(f"- [{title}](#{anchor})" + f", except {', '.join(missing)}" * bool(missing) + "\n")
        parts += [f"### {name}\n", " ".join((command.help or "").split()) + "\n", table(own)]
        parts += ["It also takes these groups:\n", "".join(groups)] if groups else []
    parts.append("## Groups of options\n")
    for title, rows in shared.items():
        parts += [f"### {title}\n", table(list(rows.values()))]
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
