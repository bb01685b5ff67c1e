"""DSJSON: a line for each event, with its context in `c` and the actions in `c._multi`."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from backtrail.interop.vw.examples import (
    Actions,
    Example,
    checked_label,
    read_examples,
    unsupported,
)
from backtrail.interop.vw.features import Tokens, number, valued, word
from backtrail.storage import LogFile
from backtrail.tables.encodings import head_text
from backtrail.tables.format import Format

_SIGNS = re.compile(r'\s*\{.*"(_label_cost|_label_ca|_multi|_outcomes)"\s*:', re.DOTALL)
_OTHER_KINDS = {
    "_outcomes": "conditional contextual bandits (CCB) or slates",
    "_slots": "conditional contextual bandits (CCB) or slates",
    "_label_ca": "continuous actions (CATS)",
    "_label": "JSON with a _label",
    "__aid": "actions that are kept in a separate dictionary (__aid)",
}


def _detect(file: LogFile) -> bool:
    return bool(_SIGNS.match(head_text(file)))


def _features(values: dict[str, Any], namespace: str = "") -> Tokens:
    tokens: Tokens = []
    for name, value in values.items():
        if name in _OTHER_KINDS:
            raise unsupported(_OTHER_KINDS[name])
        if name == "_text":
            tokens += [(word(namespace, text), 1.0) for text in str(value).split()]
        elif not name.startswith("_"):
            tokens += _feature(namespace, name, value)
    return tokens


def _feature(namespace: str, name: str, value: Any) -> Tokens:
    if isinstance(value, str):
        return [(valued(namespace, name, value), 1.0)]
    if isinstance(value, int | float):
        return [(number(namespace, name), float(value))]
    inner = number(namespace, name).name
    if isinstance(value, dict):
        return _features(value, inner)
    tokens: Tokens = []
    for place, entry in enumerate(value or ()):
        is_number = isinstance(entry, int | float)
        tokens += (
            _feature(inner, str(place), entry) if is_number else _feature(namespace, name, entry)
        )
    return tokens


def _action(text: bytes) -> tuple[str, Tokens]:
    """Azure Personalizer keeps an action's id under `i`."""
    action = from_json(text)
    own = action["i"] if isinstance(action.get("i"), dict) else {}
    return str(action.get("_tag", own.get("id", ""))), _features(action)


def _events(lines: Iterator[str], actions: Actions, tally: Counter[str]) -> Iterator[Example]:
    for line in filter(None, lines):
        try:
            event = from_json(line)
        except ValueError as error:
            problem = str(error).partition(" at line")[0]
            raise ValueError(
                f"not valid JSON ({problem}). Each event must be one whole line"
            ) from None
        try:
            if event.get("_skipLearn"):
                tally["skipped"] += 1
            elif (
                "c" not in event
                and event.keys() & {"RewardValue", "v", "o"}
                and "_multi" not in event
            ):
                tally["rewards"] += 1
            else:
                yield _example(event, actions, tally)
        except (AttributeError, TypeError, LookupError, OverflowError):
            raise ValueError("this is not laid out as a DSJSON event") from None


def _example(event: dict[str, Any], actions: Actions, tally: Counter[str]) -> Example:
    for name in _OTHER_KINDS.keys() & event.keys():
        raise unsupported(_OTHER_KINDS[name])
    # Plain `--json` has the context where DSJSON has the event.
    context = event["c"] if "c" in event and "_multi" not in event else event
    details = event if context is not event else {}
    example = Example(features=_features(context))
    for role, name in (("time", "Timestamp"), ("decision_id", "EventId")):
        if details.get(name) is not None:
            example.more[role] = str(details[name])
    if dropped := details.get("pdrop"):
        if not 0 < dropped < 1:
            raise ValueError(f"pdrop is {dropped}, but must be at least 0 and below 1")
        example.more["weight"] = 1 / (1 - dropped)

    ranking = details.get("a") or [None]
    taken = (
        event["_labelIndex"] + 1
        if "_labelIndex" in event
        else event.get("_label_Action", ranking[0])
    )
    if "_multi" in context:
        example.candidates = actions.numbers([*map(to_json, context["_multi"])], _action)
        if taken is not None and not 0 < taken <= len(example.candidates):
            raise ValueError(f"action {taken} was taken, but _multi has {len(example.candidates)}")
        example.action = None if taken is None else example.candidates[int(taken) - 1]
    elif actions.ids:
        raise ValueError("this event has no _multi, as the earlier ones have")
    else:
        example.action = event.get("_label_Action", taken)
    if taken is None:
        return example

    probability = event.get("_label_probability")
    if probability is None and taken in ranking:
        probability = details["p"][ranking.index(taken)]
    cost = event.get("_label_cost")
    if cost is None and (values := [x["v"] for x in details.get("o", ()) if "v" in x]):
        cost = -sum(map(float, values))
        tally["summed"] += 1
    checked, example.probability = checked_label(cost or 0, probability)
    example.cost = None if cost is None else checked
    return example


FORMAT = Format(name="dsjson", detect=_detect, read=partial(read_examples, _events))
