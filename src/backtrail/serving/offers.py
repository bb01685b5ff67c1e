"""The actions that a request chooses among: the policy's, a newer table's, or its own candidates."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.coding import Coding
from backtrail.episodes import ActionTable, Column
from backtrail.policy import Policy, RowError
from backtrail.policy.history import rows_at_once
from backtrail.policy.labels import json_actions
from backtrail.policy.parser import RowParser
from backtrail.policy.policy import over_table
from backtrail.policy.subpolicy import Subpolicy
from backtrail.serving.bodies import LONGEST_KEY
from backtrail.serving.errors import Refusal
from backtrail.spec import Actions, Feature, Label, ReadOptions, spell


class Choosing:
    """One subpolicy, with what it takes to read and write its labels."""

    def __init__(self, subpolicy: Subpolicy, parser: RowParser) -> None:
        self.subpolicy, self.parser = subpolicy, parser
        self.as_json, self.rows_at_once = (
            json_actions(subpolicy.coding.actions),
            rows_at_once(subpolicy),
        )

    @cached_property
    def labels(self) -> list[str]:
        return list(self.parser.labels)


class Offer:
    """A policy over one set of actions. `table` is None if the policy has none."""

    def __init__(self, policy: Policy, parsers: Mapping[str, RowParser] | None = None) -> None:
        self._policy, self.table = policy, policy.action_table
        self.number: int | None = None
        """The table's in the decision log, once a decision has been logged."""
        self.choosing = {
            name: Choosing(own, (parsers or policy.agents.parsers)[name])
            for name, own in policy.subpolicies.items()
        }
        self.actions: Actions = next(iter(policy.subpolicies.values())).coding.actions

    def among(self, candidates: list[Any]) -> "Offer":
        """The same policy over a request's candidates. One that is only a label is the table's."""
        if self.table is None:
            message = (
                "'candidates': this policy has no action table. To choose among some of its "
                "actions, list them in each row's 'allowed'."
            )
            raise Refusal(422, message, "candidates")
        try:
            policy = over_table(self._policy, self._read(self.table, candidates))
        except RowError as error:
            message = f"Candidate {error.row + 1}, {error.field!r}: {error.problem}"
            raise Refusal(422, message, "candidates") from None
        subpolicies = policy.subpolicies.items()
        return Offer(
            policy, {k: self.choosing[k].parser.over(own.coding) for k, own in subpolicies}
        )

    def _read(self, table: ActionTable, candidates: list[Any]) -> ActionTable:
        key = table.key
        labels, named = (
            _labels([own.get(key) if type(own) is dict else own for own in candidates], key),
            [],
        )
        if set(map(type, candidates)) != {dict} or min(map(len, candidates)) == 1:
            named = [
                at for at, own in enumerate(candidates) if type(own) is not dict or len(own) == 1
            ]
        if named and table.features:
            places = table.places([labels[at] for at in named])
            if (places < 0).any():
                problem = "the action table does not have it, so give its features too."
                raise RowError(named[places.argmin()], key, problem)
            if len(named) == len(labels):
                return table.describing(labels)
            for at, place in zip(named, places.tolist(), strict=True):
                candidates[at] = {
                    f.name: _cell(f, table.columns[f.name][place]) for f in table.features
                }
        cells = self._parser.columns(candidates)
        features, columns = [], {}
        for feature in table.features:
            own, columns[feature.name] = _column(feature, cells[feature.name])
            features.append(own)
        return ActionTable.of(key, labels, features, columns)

    @cached_property
    def _parser(self) -> RowParser:
        assert self.table is not None
        options = ReadOptions(read_option=self._policy.read_options.read_option)
        return RowParser(Coding.unscaled(self.table.features, self.actions), options, self.actions)


def _labels(given: list[Any], key: str) -> list[Label]:
    """Each is checked, all at once if they are distinct, plain text."""
    if (
        set(map(type, given)) == {str}
        and len(set(given) - {""}) == len(given)
        and [*map(str.strip, given)] == given
        and max(map(len, given)) <= LONGEST_KEY
    ):
        return given
    places: dict[str, int] = {}
    for place, label in enumerate(given):
        if type(label) is str:
            is_label = 0 < len(label) <= LONGEST_KEY and label == label.strip()
        else:
            is_label = isinstance(label, int | float) and abs(label) < 2**63
        if not is_label:
            problem = f"give a number, or unpadded text of at most {LONGEST_KEY:,} characters."
            raise RowError(place, key, problem)
        if (
            first := places.setdefault(label if type(label) is str else spell(label), place)
        ) < place:
            raise RowError(place, key, f"{label!r} is also candidate {first + 1}.")
    return given


def _cell(feature: Feature, value: Column) -> Any:
    """A table's value as a request would give it."""
    if feature.kind == "category":
        return feature.categories[value] if value >= 0 else None
    return value.tolist() if feature.shape or not math.isnan(value) else None


def _column(feature: Feature, cells: Sequence[Any]) -> tuple[Feature, Column]:
    """A feature with just the categories that occur, and its column."""
    if feature.kind != "category":
        return feature, np.array(cells, float).reshape(len(cells), *feature.shape)
    met = tuple(text for text in dict.fromkeys(cells) if text is not None)
    codes = {text: code for code, text in enumerate(met)} | {None: -1}
    column = np.fromiter(map(codes.__getitem__, cells), np.int32, len(cells))
    return feature.model_copy(update={"categories": met}), column
