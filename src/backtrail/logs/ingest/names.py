"""Finding columns by name, whatever their case and spacing."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache


@lru_cache(maxsize=2**16)
def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def match(name: str, names: Collection[str]) -> str | None:
    """`name` as `names` spells it. An exact match comes first."""
    if name in names:
        return name
    return next((known for known in names if fold(known) == fold(name)), None)


def match_group(name: str, leaves: Collection[str]) -> str | None:
    """As `match`, where `obs` also stands for `obs.cart` and `obs.pole`."""
    depth = name.count(".") + 1
    return match(name, dict.fromkeys(".".join(leaf.split(".")[:depth]) for leaf in leaves))


def leaves_of(name: str, leaves: Collection[str]) -> list[str]:
    """The columns that a name from `match_group` stands for."""
    nested = [leaf for leaf in leaves if leaf.startswith(f"{name}.")]
    return [name] if name in leaves else nested
