"""Names, literals and the few compound expressions that the query is built from."""

from collections.abc import Iterable, Sequence
from typing import Any

from backtrail.spec import PolicyError

_GROUP = 32


def cannot(reason: str) -> PolicyError:
    return PolicyError(
        f"SQL cannot express this policy: {reason}. `backtrail explain POLICY LOGS --out RULES` "
        "saves rules that imitate it, which may be exported in its place."
    )


def name(text: str) -> str:
    return _quoted(text, '"')


def literal(value: Any) -> str:
    if isinstance(value, str):
        return _quoted(value, "'")
    return str(value).upper() if isinstance(value, int) else number(value)


def number(value: Any) -> str:
    """With an exponent, since DuckDB takes any other fraction for a decimal of few digits."""
    text = repr(float(value))
    return text if "e" in text else f"{text}e0"


def _quoted(text: str, mark: str) -> str:
    if "\0" in text:
        raise PolicyError(f"{text!r} holds a zero byte, which SQL cannot spell.")
    return mark + text.replace(mark, 2 * mark) + mark


def case(branches: Iterable[tuple[str, str]], otherwise: str, subject: str = "") -> str:
    if not (whens := [f"WHEN {condition} THEN {result}" for condition, result in branches]):
        return otherwise
    return " ".join([f"CASE {subject}".strip(), *whens, f"ELSE {otherwise} END"])


def total(terms: Sequence[str], between: str = " + ") -> str:
    """A sum in bracketed groups, since engines limit the depth of an expression to about 1,000."""
    while len(terms) > _GROUP:
        groups = (terms[start : start + _GROUP] for start in range(0, len(terms), _GROUP))
        terms = [f"({between.join(group)})" for group in groups]
    return between.join(terms)
