"""The columns of a regression's design, read from a row of the table."""

import re
from collections.abc import Sequence

import numpy as np

from backtrail.coding import CLIP, MISSING, UNKNOWN, Coding
from backtrail.export.sql.syntax import cannot, case, literal, name, number
from backtrail.regression import Lookup
from backtrail.spec import Feature

ROWS = name("rows")
_YES, _NO = ("true", "yes", "t", "y", "1", "1.0"), ("false", "no", "f", "n", "0", "0.0")


def text_of(column: str, trim: bool = True) -> str:
    """A cell as text, which is empty for a null."""
    text = f"CAST({ROWS}.{name(column)} AS TEXT)"
    return f"COALESCE({f'trim({text})' if trim else text}, '')"


def just_above(threshold: float) -> float:
    """Halfway to the next float32: doubles up to it round to at most `threshold`."""
    above = np.nextafter(np.float32(threshold), np.float32(np.inf))
    return (float(threshold) + float(above)) / 2


class DesignColumns:
    """Numbers come first, then the flags of missing ones, then look-ups, as in `regression.design`."""

    def __init__(self, coding: Coding, lookups: Sequence[Lookup]) -> None:
        self._coding, self._lookups = coding, lookups
        self._entries = [f for f in coding.numeric_features for _ in range(f.size)]
        self._first_lookup = len(self._entries) + len(coding.flagged)

    def is_scaled(self, column: int) -> bool:
        return column < len(self._entries)

    def value(self, column: int) -> str:
        if column >= self._first_lookup:
            text, values, otherwise = self._looked_up(column)
            branches = [(literal(k), number(v)) for k, v in values.items() if v != otherwise]
            return f"CAST({case(branches, number(otherwise), text)} AS DOUBLE PRECISION)"
        if not self.is_scaled(column):
            return case([(f"{self._flagged(column)} IS NULL", "1")], "0")
        raw = _number(self._entries[column])
        centre, scale = self._coding.centre[column], self._coding.scale[column]
        limits = [
            (f"{raw} {side} {number(centre + sign * CLIP * scale)}", number(sign * CLIP))
            for side, sign in ((">", 1), ("<", -1))
        ]
        return case(limits, f"COALESCE(({raw} - {number(centre)}) * {number(1 / scale)}, 0)")

    def condition(self, column: int, threshold: float, left: bool) -> str:
        """True for the rows on one side of a split, in the table's own units and labels."""
        if column >= self._first_lookup:
            text, values, otherwise = self._looked_up(column)
            apart = [k for k, v in values.items() if (v <= threshold) != (otherwise <= threshold)]
            by_default = (otherwise <= threshold) == left
            if not apart:
                return literal(by_default)
            return f"{text} {'NOT IN' if by_default else 'IN'} ({', '.join(map(literal, apart))})"
        low, high = (-CLIP, CLIP) if self.is_scaled(column) else (0, 1)
        if not low <= threshold < high:
            return literal((threshold >= high) == left)
        if not self.is_scaled(column):
            return f"{self._flagged(column)} {'IS NOT NULL' if left else 'IS NULL'}"
        raw = _number(self._entries[column])
        centre, scale = self._coding.centre[column], self._coding.scale[column]
        edge = centre + just_above(threshold) * scale
        if np.float32((edge - centre) * (1 / scale)) > threshold:
            edge = np.nextafter(edge, -np.inf)
        compared = f"{raw} {'<=' if left else '>'} {number(edge)}"
        # A missing number is coded as 0.
        return f"COALESCE({compared}, TRUE)" if (threshold >= 0) == left else compared

    def _flagged(self, column: int) -> str:
        return _number(self._entries[self._coding.flagged[column - len(self._entries)]])

    def _looked_up(self, column: int) -> tuple[str, dict[str, float], float]:
        """The category as text, the look-up's value for each spelling, and that for any other."""
        lookup = self._lookups[column - self._first_lookup]
        feature, vocabulary = list(self._coding.vocabularies.items())[lookup.category]
        codes = {"": MISSING} | _typed_spellings(vocabulary) | vocabulary
        table = lookup.table.tolist()
        values = {
            text: table[code if code < len(table) else UNKNOWN] for text, code in codes.items()
        }
        is_trimmed = all(text == text.strip(" ") for text in vocabulary)
        return text_of(feature, is_trimmed), values, table[UNKNOWN]


def _typed_spellings(vocabulary: dict[str, int]) -> dict[str, int]:
    """How a database spells categories that it holds as floats or booleans."""
    if vocabulary.keys() <= {"true", "false"}:
        return {str(int(text == "true")): code for text, code in vocabulary.items()}
    if all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text) for text in vocabulary):
        return {f"{text}.0": code for text, code in vocabulary.items() if "." not in text}
    return {}


def _number(feature: Feature) -> str:
    """The feature as a double, which is null where it is missing."""
    if feature.kind == "boolean":
        text = f"lower({text_of(feature.name)})"
        branches = [
            (f"{text} IN ({', '.join(map(literal, words))})", number(value))
            for words, value in ((_YES, 1), (_NO, 0))
        ]
        return f"CAST({case(branches, 'NULL')} AS DOUBLE PRECISION)"
    if feature.kind != "number":
        raise cannot(f"its feature {feature.name!r} is a {feature.kind}, not one value per row")
    return f"NULLIF(CAST({ROWS}.{name(feature.name)} AS DOUBLE PRECISION), 'NaN')"
