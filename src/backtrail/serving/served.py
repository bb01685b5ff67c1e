"""One policy, ready to answer rows."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.episodes import ActionTable, Column
from backtrail.policy import Policy, RowError
from backtrail.policy.decisions import PROBABILITY, Decisions
from backtrail.policy.live import NEW, LivePolicy
from backtrail.policy.parser import AllowedLabels
from backtrail.serving.bodies import episode_key, key_part, optional
from backtrail.serving.describing import describe, outcomes_of
from backtrail.serving.histories import Histories, History
from backtrail.serving.offers import Choosing, Offer
from backtrail.serving.options import ServeOptions
from backtrail.spec import Feature, parse_duration

_DEFAULT_AGE = "1d"
_WARM_ROWS = (1, 2, 16, 256)
_ALLOWED_VALUES = 500
"""Room in each row of a full request for its allowed actions."""


class Decided:
    """Each row's answer, what the log will hold of it, and the history that it adds to."""

    __slots__ = ("answers", "contents", "histories", "unseen")

    def __init__(self, contents: list[dict[str, Any]]) -> None:
        self.contents, self.answers = contents, contents.copy()
        self.histories: dict[int, History] = {}
        self.unseen: defaultdict[str, int] = defaultdict(int)


@dataclass(slots=True)
class _Group:
    """The rows that one subpolicy answers."""

    live: LivePolicy
    choosing: Choosing
    places: Sequence[int]
    coded: dict[str, Column]
    allowed: AllowedLabels | None

    def at(self, rows: Any) -> tuple[dict[str, Column], Column | None]:
        """The coded columns and the mask of some of its rows."""
        coded = self.coded
        if rows != slice(0, len(self.places)):
            coded = {name: column[rows] for name, column in coded.items()}
        return coded, None if self.allowed is None else self.allowed.masks(rows)


class Served:
    """`offer` may be replaced at any time, which keeps the histories and the version."""

    def __init__(self, policy: Policy, options: ServeOptions) -> None:
        self.policy = policy = policy.with_rule(options.sample, options.explore)
        self.version = policy.version
        wait = parse_duration(options.reward_wait) if options.reward_wait else 0
        self.description = describe(policy, wait)
        age = options.max_age or self.description.options.get("idle", _DEFAULT_AGE)
        self.histories = Histories(options.max_episodes, parse_duration(age))
        self.offer, spec = Offer(policy), self.description.spec
        features = (*spec.features, *(policy.action_table.features if policy.action_table else ()))
        self.row_values = min(spec.actions.size, _ALLOWED_VALUES) + sum(f.size for f in features)
        self._names, self._first = self.description.names, next(iter(policy.subpolicies))
        self.outcomes = outcomes_of(policy, self.description, options.outcomes)
        self._live_policies = {
            name: LivePolicy(subpolicy) for name, subpolicy in policy.subpolicies.items()
        }
        self._takes_agent = bool(policy.policy_of or policy.read_options.agent)
        self._arrays = [feature.name for feature in spec.features if feature.shape]

    def prepare(self, table: ActionTable | None = None) -> Offer:
        """Its offer of a table's actions, or else of its own.

        It is tried out now, so that no request waits for compiling and nothing broken is taken up.
        """
        offer = Offer(self.policy if table is None else self.policy.with_action_table(table))
        for choosing in offer.choosing.values():
            subpolicy, labels = choosing.subpolicy, len(choosing.labels)
            blank = {feature.name: _blank(feature) for feature in subpolicy.coding.features}
            for count in (min(count, choosing.rows_at_once) for count in _WARM_ROWS):
                masked = labels and self.policy.read_options.allowed
                allowed = np.ones((count, labels), bool) if masked else None
                coded = subpolicy.coding.encode_values([blank] * count)
                rng = np.random.default_rng(0)
                LivePolicy(subpolicy).decide(coded, allowed, np.full(count, NEW), rng)
        return offer

    def decide(
        self, rows: Sequence[dict[str, Any]], offer: Offer, probabilities: bool, rng: Any
    ) -> Decided:
        """Every row is checked before any is decided, so a refusal leaves no trace in a history."""
        decided = Decided([self._keys(row, place) for place, row in enumerate(rows)])
        if self._takes_agent or len(offer.choosing) > 1:
            routes = self.policy.agents.route([own.get("agent") for own in decided.contents])
            groups = [self._group(name, offer, own, rows, decided) for name, own in routes.items()]
        else:
            groups = [self._group(self._first, offer, range(len(rows)), rows, decided)]
        for group in groups:
            decide = self._with_history if group.live.subpolicy.has_memory else self._alone
            decide(
                group,
                decided,
                [PROBABILITY] if probabilities and group.choosing.labels else [],
                rng,
            )
        return decided

    def _keys(self, row: dict[str, Any], place: int) -> dict[str, Any]:
        """The start of what the log will hold of a row."""
        content: dict[str, Any] = {}
        if key := episode_key(row, place, self._names.episode):
            content["episode"] = key
        if self._takes_agent and (agent := key_part(row, place, self._names.agent)):
            content["agent"] = agent
        return content

    def _group(
        self,
        name: str,
        offer: Offer,
        places: Sequence[int],
        rows: Sequence[dict[str, Any]],
        decided: Decided,
    ) -> _Group:
        choosing, field, contents = offer.choosing[name], self._names.allowed, decided.contents
        parser, own = (
            choosing.parser,
            rows if len(places) == len(rows) else [rows[at] for at in places],
        )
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
            contents[place]["features"] = features
        for place, positions in zip(places, allowed.positions if allowed else (), strict=False):
            if positions is not None:
                contents[place]["allowed"] = [choosing.labels[at] for at in positions]
        return _Group(self._live_policies[name], choosing, places, coded, allowed)

    def _alone(self, group: _Group, decided: Decided, wanted: list[str], rng: Any) -> None:
        subpolicy, count, size = (
            group.choosing.subpolicy,
            len(group.places),
            group.choosing.rows_at_once,
        )
        for start in range(0, count, size):
            coded, allowed = group.at(block := slice(start, min(start + size, count)))
            part, _ = subpolicy.decide(subpolicy.inputs_of(coded), {}, allowed, rng, wanted)
            self._answer(group.choosing, part, group.places[block], decided)

    def _with_history(self, group: _Group, decided: Decided, wanted: list[str], rng: Any) -> None:
        live, histories = group.live, self.histories
        contents = [decided.contents[place] for place in group.places]
        keys = [(c["episode"], c.get("agent")) if "episode" in c else None for c in contents]
        for rows in _waves(keys, group.choosing.rows_at_once):
            known = [histories.get(keys[row]) for row in rows]
            handles = np.array([NEW if history is None else history.handle for history in known])
            move = live.decide(*group.at(rows), handles, rng, group.choosing.subpolicy)
            by_label = {PROBABILITY: move.distribution.probabilities} if wanted else {}
            part = Decisions(move.action, move.propensity, by_label)
            self._answer(
                group.choosing, part, places := [group.places[row] for row in rows], decided
            )
            if lone := [at for at, row in enumerate(rows) if keys[row] is None]:
                live.forget(move.handles[lone])
            for row, place, handle in zip(rows, places, move.handles.tolist(), strict=True):
                step = 0
                if keys[row] is not None:
                    decided.histories[place] = histories.advance(keys[row], live, handle)
                    step = decided.histories[place].steps - 1
                decided.answers[place] |= {"afresh": step == 0, "step": step}

    def _answer(
        self, choosing: Choosing, part: Decisions, places: Sequence[int], decided: Decided
    ) -> None:
        actions = choosing.as_json(part.action)
        for place, action, chance in zip(places, actions, part.propensity.tolist(), strict=True):
            decided.contents[place]["action"] = action
            decided.answers[place] = {
                "id": None,
                "action": action,
                "propensity": chance if math.isfinite(chance) else None,
                "version": self.version,
            }
        if part.by_label:
            for place, chances in zip(places, part.by_label[PROBABILITY].tolist(), strict=True):
                by_label = dict(zip(choosing.labels, chances, strict=True))
                decided.answers[place]["probabilities"] = by_label


def _blank(feature: Feature) -> Any:
    if feature.kind == "category":
        return next(iter(feature.categories), None)
    return [0] * feature.size if feature.shape else 0


def _flat(entries: Column | list[Any]) -> list[Any]:
    """An image's pixels, or a vector's numbers, as the log holds them."""
    return [*map(float, entries)] if isinstance(entries, list) else entries.ravel().tolist()


def _waves(keys: Sequence[Hashable | None], most: int) -> Iterator[list[int]]:
    """Rows of one episode are consecutive steps, so each wave holds at most one of them."""
    waves: dict[int, list[int]] = {}
    met: dict[Hashable, int] = defaultdict(int)
    for row, key in enumerate(keys):
        waves.setdefault(met[key], []).append(row)
        met[key] += key is not None
    for wave in waves.values():
        yield from (wave[start : start + most] for start in range(0, len(wave), most))
