"""What is to be run on a database, with `:name` for each bound time."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime

# Quoted text and comments are matched whole, so that nothing inside them counts.
_TOKEN = re.compile(
    r"""\b[eE]'(?:[^'\\]|\\.)*' | '[^']*' | "[^"]*" | `[^`]*` | /\*.*?\*/
    | \$(?P<tag>[A-Za-z_]*)\$.*?\$(?P=tag)\$
    | (?P<comment>--[^\n]*) | (?<![:\w\]]):(?P<name>[A-Za-z_]\w*)""",
    re.VERBOSE | re.DOTALL,
)


def placeholders_in(sql: str) -> list[str]:
    return [token["name"] for token in _TOKEN.finditer(sql) if token["name"]]


@dataclass(frozen=True)
class Statement:
    sql: str
    times: Mapping[str, datetime]
    """In `timezone`."""
    timezone: str
    """That of the columns whose times name none."""
    memory: int | None
    """Bytes that a database which runs in this process may use."""

    def spelled(self, marker: Callable[[str], str]) -> str:
        """The SQL with a driver's own marker for each bound time.

        Line comments go, since a driver may wrap the query in a statement of its own.
        """

        def replace(token: re.Match[str]) -> str:
            if token["name"] in self.times:
                return marker(token["name"])
            return "" if token["comment"] else token[0]

        return _TOKEN.sub(replace, self.sql).strip()

    @property
    def values(self) -> list[datetime]:
        """One for each marker, in order."""
        return [self.times[name] for name in placeholders_in(self.sql) if name in self.times]
