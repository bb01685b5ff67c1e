"""One policy, ready to answer rows."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.policy import Policy, RowError
from backtrail.policy.labels import json_actions
from backtrail.policy.live import NEW, LivePolicy, Move
from backtrail.serving.bodies import episode_key, key_part, optional
from backtrail.serving.describing import describe
from backtrail.serving.histories import Histories, History
from backtrail.serving.options import ServeOptions
from backtrail.spec import Feature, parse_duration, spell

_DEFAULT_AGE = "1d"
_WARM_ROWS = (1, 2, 16, 256)


@dataclass(slots=True)
class Decided:
    """Each row's answer, what the log will hold of it, and the history that it adds to."""

    answers: list[dict[str, Any]]
    contents: list[dict[str, Any]]
    histories: dict[int, History] = field(default_factory=dict)
    unseen: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))


@dataclass(slots=True)
class _Group:
    """The rows that one subpolicy answers."""

    live: LivePolicy
    places: list[int]
    coded: dict[str, Column]
    allowed: Column | None


class Served:
    def __init__(self, policy: Policy, options: ServeOptions) -> None:
        self.policy = policy = policy.with_rule(options.sample, options.explore)
        self.version = policy.version
        wait = parse_duration(options.reward_wait) if options.reward_wait else 0
        self.description = describe(policy, wait)
        age = options.max_age or self.description.options.get("idle", _DEFAULT_AGE)
        self.histories = Histories(options.max_episodes, parse_duration(age))
        spec = self.description.spec
        self.row_values = spec.actions.size + sum(feature.size for feature in spec.features)
        self._names = self.description.names
        self._live_policies = {
            name: LivePolicy(subpolicy) for name, subpolicy in policy.subpolicies.items()
        }
        self._takes_agent = bool(policy.policy_of or policy.read_options.agent)
        self._as_json = {
            live: json_actions(live.subpolicy.coding.actions)
            for live in self._live_policies.values()
        }
        self._arrays = [feature.name for feature in spec.features if feature.shape]
        self._labels = {
            name: [spell(label) for label in getattr(subpolicy.coding.actions, "labels", ())]
            for name, subpolicy in policy.subpolicies.items()
        }

    def warm_up(self) -> None:
        """Compile now, so that no request waits for it, and a broken policy is never taken up."""
        for live in self._live_policies.values():
            subpolicy, labels = live.subpolicy, getattr(live.subpolicy.coding.actions, "labels", ())
            blank = {feature.name: _blank(feature) for feature in subpolicy.coding.features}
            for count in _WARM_ROWS:
                masked = labels and self.policy.read_options.allowed
                allowed = np.ones((count, len(labels)), bool) if masked else None
                coded, rng = (
                    subpolicy.coding.encode_values([blank] * count),
                    np.random.default_rng(0),
                )
                LivePolicy(subpolicy).decide(coded, allowed, np.full(count, NEW), rng)

    def decide(self, rows: Sequence[dict[str, Any]], probabilities: bool, rng: Any) -> Decided:
        """Every row is checked before any is decided, so a refusal leaves no trace in a history."""
        decided = Decided([{} for _ in rows], [{} for _ in rows])
        groups = {
            name: self._group(name, places, rows, decided)
            for name, places in self._route(rows, decided.contents).items()
        }
        for name, group in groups.items():
            labels = self._labels[name] if probabilities else []
            if group.live.subpolicy.has_memory:
                self._with_history(group, decided, labels, rng)
            else:
                handles = np.zeros(len(group.places), np.int64)
                move = group.live.decide(group.coded, group.allowed, handles, rng)
                self._answer(group.live, move, group.places, decided, labels)
        return decided

    def _route(
        self, rows: Sequence[dict[str, Any]], contents: list[dict[str, Any]]
    ) -> dict[str, list[int]]:
        names = self._names
        for place, (row, content) in enumerate(zip(rows, contents, strict=True)):
            if key := episode_key(row, place, names.episode):
                content["episode"] = key
            if self._takes_agent and (agent := key_part(row, place, names.agent)):
                content["agent"] = agent
        return self.policy.agents.route([content.get("agent") for content in contents])

    def _group(
        self, name: str, places: list[int], rows: Sequence[dict[str, Any]], decided: Decided
    ) -> _Group:
        live, field = self._live_policies[name], self._names.allowed
        parser, own = self.policy.agents.parsers[name], [rows[place] for place in places]
        try:
            values = parser.values(own)
            allowed = parser.allowed([optional(row, field) for row in own], field)
        except RowError as error:
            raise RowError(places[error.row], error.field, error.problem) from None
        coded = parser.coding.encode_values(values, decided.unseen)
        for place, features in zip(places, values, strict=True):
            for feature in self._arrays:
                if feature in features:
                    features[feature] = _flat(features[feature])
            decided.contents[place]["features"] = features
        if allowed is not None:
            for place, mask in zip(places, allowed.tolist(), strict=True):
                pairs = zip(self._labels[name], mask, strict=True)
                decided.contents[place]["allowed"] = [label for label, may in pairs if may]
        return _Group(live, places, coded, allowed)

    def _with_history(self, group: _Group, decided: Decided, labels: list[str], rng: Any) -> None:
        live, histories = group.live, self.histories
        contents = [decided.contents[place] for place in group.places]
        keys = [(c["episode"], c.get("agent")) if "episode" in c else None for c in contents]
        for rows in _waves(keys):
            known = [histories.get(keys[row]) for row in rows]
            handles = np.array([NEW if history is None else history.handle for history in known])
            coded = {name: column[rows] for name, column in group.coded.items()}
            allowed = None if group.allowed is None else group.allowed[rows]
            move = live.decide(coded, allowed, handles, rng)
            places = [group.places[row] for row in rows]
            self._answer(live, move, places, decided, labels)
            if lone := [at for at, row in enumerate(rows) if keys[row] is None]:
                live.forget(move.handles[lone])
            for row, place, handle in zip(rows, places, move.handles.tolist(), strict=True):
                step = 0
                if keys[row] is not None:
                    decided.histories[place] = histories.advance(keys[row], live, handle)
                    step = decided.histories[place].steps - 1
                decided.answers[place] |= {"afresh": step == 0, "step": step}

    def _answer(
        self, live: LivePolicy, move: Move, places: list[int], decided: Decided, labels: list[str]
    ) -> None:
        actions = self._as_json[live](move.action)
        for place, action, chance in zip(places, actions, move.propensity.tolist(), strict=True):
            decided.contents[place]["action"] = action
            decided.answers[place] = {
                "id": None,
                "action": action,
                "propensity": chance if math.isfinite(chance) else None,
                "version": self.version,
            }
        if labels:
            for place, chances in zip(
                places, move.distribution.probabilities.tolist(), strict=True
            ):
                decided.answers[place]["probabilities"] = dict(zip(labels, chances, strict=True))


def _blank(feature: Feature) -> Any:
    if feature.kind == "category":
        return next(iter(feature.categories), None)
    return [0] * feature.size if feature.shape else 0


def _flat(entries: Column | list[Any]) -> list[Any]:
    """An image's pixels, or a vector's numbers, as the log holds them."""
    return [*map(float, entries)] if isinstance(entries, list) else entries.ravel().tolist()


def _waves(keys: Sequence[Hashable | None]) -> Iterator[list[int]]:
    """Rows of one episode are consecutive steps, so each wave holds at most one of them."""
    waves: dict[int, list[int]] = {}
    met: dict[Hashable, int] = defaultdict(int)
    for row, key in enumerate(keys):
        waves.setdefault(met[key], []).append(row)
        met[key] += key is not None
    yield from waves.values()
