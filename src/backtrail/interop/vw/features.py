"""Vowpal Wabbit's sparse features, as columns.

A feature is called `namespace.name`, and is 0 where an example lacks it. Text values such as
`city=Paris` make one column of categories, and so do the bare words of a namespace, as long as no
example has two of them. Otherwise each is a column of its own, such as `tag=sport`.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from backtrail.episodes import Column
from backtrail.spec import Feature

MAX_COLUMNS = 1_000
"""Of numbers. The rarest features beyond these are left out."""


class Token(NamedTuple):
    """A feature without its weight."""

    name: str
    group: str | None = None
    """The column of categories that it may belong to."""
    category: str = ""


Tokens = list[tuple[Token, float]]


def number(namespace: str, name: str) -> Token:
    return Token(f"{namespace}.{name}" if namespace else name)


def valued(namespace: str, name: str, value: str) -> Token:
    column = number(namespace, name).name
    return Token(f"{column}={value}", column, value)


def word(namespace: str, text: str) -> Token:
    name, _, value = text.partition("=")
    if name and value:
        return valued(namespace, name, value)
    return Token(number(namespace, text).name, namespace or "word", text)


class SparseRows:
    """Add every row, then `choose` the features, and then take their `columns` block by block."""

    def __init__(self) -> None:
        self._numbers: dict[Token, int] = {}
        self._ends, self._tokens, self._weights = array("q", [0]), array("i"), array("f")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, tokens: Tokens) -> None:
        numbers = self._numbers
        self._tokens.extend([numbers.setdefault(token, len(numbers)) for token, _ in tokens])
        self._weights.extend([weight for _, weight in tokens])
        self._ends.append(len(self._tokens))

    def _entries(self, start: int, stop: int) -> tuple[Column, Column, Column]:
        ends = np.asarray(self._ends)[start : stop + 1]
        rows = np.repeat(np.arange(len(ends) - 1), np.diff(ends))
        among = slice(ends[0], ends[-1])
        return rows, np.asarray(self._tokens)[among], np.asarray(self._weights)[among]

    def choose(
        self, expected: Sequence[Feature] | None, least: int = 1
    ) -> tuple[list[Feature], list[str]]:
        """The features, and the names of those left out: the rarest, or any in under `least` rows."""
        groups: dict[str | None, list[Token]] = {}
        for token in self._numbers:
            groups.setdefault(token.group, []).append(token)
        if expected is not None:
            return [_with_categories(x, groups.get(x.name, [])) for x in expected], []
        rows, tokens, weights = self._entries(0, len(self))
        group_numbers = {group: place for place, group in enumerate(groups)}
        of_entry = np.array([group_numbers[x.group] for x in self._numbers], np.int64)[tokens]
        cells = np.sort(rows * len(groups) + of_entry)
        is_plain = np.zeros(len(groups), bool)
        is_plain[of_entry[weights != 1]] = True
        is_plain[cells[1:][cells[1:] == cells[:-1]] % max(len(groups), 1)] = True
        numeric = {token.name for token in groups.get(None, ())}
        counts = np.bincount(tokens, minlength=len(self._numbers))
        features, totals, left_out = [], dict[str, int](), list[str]()
        for (group, members), plain in zip(groups.items(), is_plain, strict=True):
            found = [int(counts[self._numbers[token]]) for token in members]
            names = {token.name for token in members}
            is_flag = len(names) == 1 and "=" not in members[0].name
            if group is None or plain or is_flag or not numeric.isdisjoint({group, *names}):
                for token, count in zip(members, found, strict=True):
                    totals[token.name] = totals.get(token.name, 0) + count
            elif max(found) < least:
                left_out.append(group)
            else:
                features.append(_with_categories(Feature(name=group, kind="category"), members))
        by_count = sorted(totals, key=lambda name: -totals[name])
        kept = {name for name in by_count[:MAX_COLUMNS] if totals[name] >= least}
        features += [Feature(name=name, kind="number") for name in totals if name in kept]
        return features, left_out + [name for name in by_count if name not in kept]

    def columns(self, features: Sequence[Feature], size: int) -> Iterable[dict[str, Column]]:
        """For each block of `size` rows."""
        numbers = {x.name: at for at, x in enumerate(x for x in features if x.kind != "category")}
        texts = {x.name: at for at, x in enumerate(x for x in features if x.kind == "category")}
        codes = {(x.name, text): at for x in features for at, text in enumerate(x.categories)}
        # What is not wanted goes to a last column, which is not handed on.
        number_of = np.array([numbers.get(x.name, -1) for x in self._numbers], np.intp)
        text_of = np.array([texts.get(x.group or "", -1) for x in self._numbers], np.intp)
        code_of = np.array([codes.get((x.group or "", x.category), -1) for x in self._numbers])
        for start in range(0, len(self), size):
            rows, tokens, weights = self._entries(start, start + size)
            count = min(size, len(self) - start)
            sums = np.zeros((len(numbers) + 1, count), np.float32)
            np.add.at(sums, (number_of[tokens], rows), np.nan_to_num(weights, posinf=np.inf))
            places = np.full((len(texts) + 1, count), -1, np.int32)
            places[text_of[tokens], rows] = code_of[tokens]
            found = {x: sums[at] for x, at in numbers.items()} | {
                x: places[at] for x, at in texts.items()
            }
            yield {feature.name: found[feature.name] for feature in features}


def _with_categories(feature: Feature, tokens: Sequence[Token]) -> Feature:
    met = sorted({token.category for token in tokens}) if feature.kind == "category" else ()
    return feature.model_copy(update={"categories": tuple(met)})
