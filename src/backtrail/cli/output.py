"""What commands print: results on standard output, all else on standard error."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from backtrail.spec.plain import plain

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """Text from a log must not steer the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], str(text))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def show(text: str = "") -> None:
    print(printable(text), flush=True)


def show_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(plain(result), allow_nan=False), flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, header_style="bold", padding=(0, 2, 0, 0))
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)
