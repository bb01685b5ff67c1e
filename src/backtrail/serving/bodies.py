"""What the two routes accept, checked before anything is decided or written."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from backtrail.policy import RowError
from backtrail.policy.plain import ABSENT, lookup
from backtrail.serving.decision_log import Reward
from backtrail.serving.errors import Refusal
from backtrail.spec import spell, suggest

LARGEST = 1e30
"""Of a reward. Even a sum of many stays below what the log's reader would refuse."""
LONGEST_KEY = 1_000
MOST_PROBABILITIES = 2_000_000
"""In one answer."""

_UNUSED_VALUES = 300
"""Room in each row for fields that the policy does not use."""
_ANY_BODY_VALUES = 1_000_000
_ACT_FIELDS = frozenset({"rows", "probabilities", "candidates"})
_REWARD_FIELDS = ("id", "reward", "outcomes", "terminated", "truncated", "idempotency_key")
_FLAGS = {True: True, False: False, None: False}


@dataclass(slots=True)
class Asked:
    rows: list[dict[str, Any]]
    probabilities: bool
    candidates: list[Any] | None


def parse_act(body: bytes, max_rows: int, row_values: int) -> Asked:
    """A row of this policy, with one candidate, holds about `row_values` values."""
    # Parsed, a value takes up to 40 times its text, so they are counted first.
    most = max(max_rows * (2 * row_values + _UNUSED_VALUES), _ANY_BODY_VALUES)
    if len(body) > most and sum(map(body.count, b",[{")) > most:
        message = f"'rows': the body has over {most:,} values; the limit is {max_rows:,} rows."
        raise Refusal(413, message, "rows")
    given = _object(body, _ACT_FIELDS)
    rows = given.get("rows")
    if type(rows) is not list:
        raise _wrong("rows", 'give a list of objects, as in {"rows": [{"feature": 1}]}')
    if len(rows) > max_rows:
        raise Refusal(413, f"'rows': there are {len(rows):,}; the limit is {max_rows:,}.", "rows")
    for place, row in enumerate(rows):
        if type(row) is not dict:
            raise RowError(place, "rows", "each row is an object from feature to value.")
    if len(given) == 1:
        return Asked(rows, False, None)
    if (candidates := given.get("candidates")) is not None:
        if type(candidates) is not list or not candidates:
            raise _wrong("candidates", "give a list of one or more actions, with their features")
        if len(candidates) > max_rows:
            message = f"'candidates': there are {len(candidates):,}; the limit is {max_rows:,}."
            raise Refusal(413, message, "candidates")
    return Asked(rows, _flag(given, "probabilities"), candidates)


def check_answer_size(rows: int, actions: int) -> None:
    if rows * actions > MOST_PROBABILITIES:
        message = (
            f"'probabilities': {rows:,} rows of {actions:,} actions are over the limit of "
            f"{MOST_PROBABILITIES:,} probabilities. Send fewer rows at a time."
        )
        raise Refusal(413, message, "probabilities")


def parse_reward(body: bytes, header_key: str | None, known: Sequence[str]) -> Reward:
    """`known` names the further outcomes that it may have."""
    given = _object(body, _REWARD_FIELDS)
    if not isinstance(given.get("id"), str):
        raise _wrong("id", "give the id of a decision, as /act answered it")
    outcomes = _outcomes(given.get("outcomes"), known)
    reward = _number(given.get("reward", 0 if outcomes else None), "reward")
    key = given.get("idempotency_key")
    key = header_key if key is None else key
    if key is not None and (not isinstance(key, str | int) or len(str(key)) > LONGEST_KEY):
        raise _wrong("idempotency_key", f"give text of at most {LONGEST_KEY:,} characters")
    ends = _flag(given, "terminated"), _flag(given, "truncated")
    return Reward(given["id"], reward, *ends, str(key) if key not in (None, "") else None, outcomes)


def _outcomes(given: Any, known: Sequence[str]) -> dict[str, float]:
    if given is None:
        return {}
    if type(given) is not dict:
        raise _wrong("outcomes", 'give an object of numbers, as in {"complaints": 1}')
    for name in given:
        if name not in known:
            hint = suggest(name[:100], known, "outcomes") if known else ""
            problem = f"the server takes no {name[:100]!r}; start it with --outcomes. {hint}"
            raise _wrong("outcomes", problem.rstrip(". "))
    return {name: _number(value, f"outcomes.{name}") for name, value in given.items()}


def _number(value: Any, field: str) -> float:
    if not isinstance(value, int | float) or not -LARGEST <= value <= LARGEST:
        raise _wrong(field, f"give a number between {-LARGEST:g} and {LARGEST:g}")
    return float(value)


def _object(body: bytes, fields: Collection[str]) -> dict[str, Any]:
    try:
        given = from_json(body)
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.", "body") from None
    if type(given) is not dict:
        raise _wrong("body", f"give a JSON object with the fields {', '.join(sorted(fields))}")
    for name in given:
        if name not in fields:
            hint = suggest(name[:100], sorted(fields), "fields")
            raise _wrong(name[:100], f"there is no such field. {hint}".rstrip("."))
    return given


def _flag(given: Mapping[str, Any], name: str) -> bool:
    value = given.get(name)
    if isinstance(value, list | dict) or value not in _FLAGS:
        raise _wrong(name, "give true or false")
    return _FLAGS[value]


def _wrong(field: str, problem: str) -> Refusal:
    return Refusal(422, f"{field!r}: {problem}.", field)


def optional(row: Mapping[str, Any], field: str) -> Any:
    """The value of a field that a row may lack."""
    value = lookup(row, field) if "." in field else row.get(field)
    return None if value is ABSENT else value


def key_part(row: Mapping[str, Any], place: int, field: str) -> str | None:
    """An episode key or agent as text, so that 7 and "7" are one."""
    value = optional(row, field)
    if type(value) is int and value.bit_length() < 128:
        return str(value)
    if value is None or value == "" or value != value:
        return None
    if isinstance(value, list | dict) or len(text := spell(value)) > LONGEST_KEY:
        raise RowError(
            place, field, f"give a number, or text of at most {LONGEST_KEY:,} characters."
        )
    return text


def episode_key(
    row: Mapping[str, Any], place: int, fields: Sequence[str]
) -> tuple[Any, ...] | None:
    parts = tuple([key_part(row, place, field) for field in fields])
    if None not in parts:
        return parts
    if any(parts):
        missing = fields[parts.index(None)]
        raise RowError(
            place, missing, f"give all of the episode key ({', '.join(fields)}) or none."
        )
    return None
