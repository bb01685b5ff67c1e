"""Finding columns by name, whatever their case and spacing."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache


@lru_cache(maxsize=2**16)
def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def match(name: str, names: Collection[str]) -> str | None:
    """`name` as `names` spells it. An exact match comes first."""
    if name in names:
        return name
    return next((known for known in names if fold(known) == fold(name)), None)


class ColumnNames:
    """An index of dotted names, in which `obs` also stands for `obs.cart` and `obs.pole`."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.columns = dict.fromkeys(columns)
        self._groups: dict[str, list[str]] = {}
        for column in self.columns:
            parts = column.split(".")
            for depth in range(1, len(parts) + 1):
                self._groups.setdefault(".".join(parts[:depth]), []).append(column)
        self._by_fold = {fold(group): group for group in reversed(self._groups)}

    def find(self, name: str) -> str | None:
        """The column or group of that name, as the table spells it."""
        return name if name in self._groups else self._by_fold.get(fold(name))

    def leaves(self, *names: str) -> list[str]:
        """The columns that names from `find` stand for."""
        groups = ([name] if name in self.columns else self._groups.get(name, []) for name in names)
        return [leaf for group in groups for leaf in group]


def match_group(name: str, columns: Collection[str]) -> str | None:
    return name if name in columns else ColumnNames(columns).find(name)


def some(names: Iterable[str], most: int = 10) -> str:
    """For a message."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if listed[most:] else "")
