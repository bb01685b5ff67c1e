"""What one call of `act` asks for, checked against the policy before any row is read."""

import os
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.policy.agents import Agents
from backtrail.policy.decisions import PREFERENCE, PROBABILITY, SCORE, Decisions
from backtrail.policy.quotas import Shortlist, within_quotas
from backtrail.policy.scorer import NETWORK
from backtrail.spec import OptionError, spell, suggest, warn

Part = tuple[Column | slice, str, Decisions]
"""Some rows, the name of the subpolicy that decided them, and its decisions."""

_Q_LEARNERS = ("dqn", "cql", "bcq")
"""The algorithms whose acting networks give values. The others' give log probabilities."""


class _Unseeded:
    """Seeding a generator takes as long as a decision, so unseeded calls share one."""

    shared = np.random.default_rng()

    @classmethod
    def renew(cls) -> None:
        cls.shared = np.random.default_rng()


if hasattr(os, "register_at_fork"):  # Forked workers must not all explore alike.
    os.register_at_fork(after_in_child=_Unseeded.renew)


class ActOptions:
    """`wanted` names the arrays by label that deciding must keep, and `gather` uses them."""

    def __init__(
        self,
        policy: Agents,
        training: Mapping[str, Any],
        probabilities: bool,
        scores: bool,
        at_most: Mapping[Any, int] | Sequence[str] | None,
        seed: int | None,
    ) -> None:
        if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
            raise OptionError(f"The seed must be a whole number from 0 up, not {seed!r}.")
        self.rng = _Unseeded.shared if seed is None else np.random.default_rng(seed)
        self._policy, self._at_most = policy, at_most
        self.wanted: list[str] = []
        if probabilities:
            _check_discrete(policy, "probabilities", "the propensity is a density where one exists")
            self.wanted.append(PROBABILITY)
        if scores:
            _check_discrete(policy, "scores", "only labels have one each")
            _check_values(policy, training)
            self.wanted.append(SCORE)
        if at_most:
            _check_discrete(policy, "at-most", "only labels can be counted")
            _check_independent(policy, probabilities)
            self._quotas = _quotas(policy, at_most)
            self.wanted.append(PREFERENCE)

    def for_policy(self, policy: Agents) -> "ActOptions":
        """For the same policy over other actions."""
        asked = copy(self)
        asked._policy = policy
        if self._at_most:
            asked._quotas = _quotas(policy, self._at_most)
        return asked

    @property
    def has_quotas(self) -> bool:
        return PREFERENCE in self.wanted

    def without_columns(self) -> "ActOptions":
        """The same draws and quotas, but no array by label."""
        asked = copy(self)
        asked.wanted = [name for name in self.wanted if name == PREFERENCE]
        return asked

    def only_columns(self) -> "ActOptions":
        """The arrays by label, which depend neither on draws nor on quotas."""
        asked = copy(self)
        asked.wanted, asked.rng = self.columns, _Unseeded.shared
        return asked

    @property
    def columns(self) -> list[str]:
        return [name for name in self.wanted if name != PREFERENCE]

    def gather(self, rows: int, parts: Iterable[Part]) -> Decisions:
        """The decisions of all rows. Each part is put away before the next is made."""
        joint = self._policy.spec.actions
        decisions = Decisions.blank(joint, rows, self.columns)
        shortlist = Shortlist(self._quotas, rows) if self.has_quotas else None
        for where, name, part in parts:
            if (places := self._policy.label_places[name]) is not None:
                part = part.among(places, joint.size)
            decisions.put(where, part)
            if shortlist is not None:
                shortlist.put(where, part.action, part.by_label[PREFERENCE])
        if SCORE in self.wanted and self._policy.read_options.minimise:
            decisions.by_label[SCORE] *= -1
        if shortlist is None:
            return decisions
        action = within_quotas(decisions.action, shortlist, joint)
        draws = not all(subpolicy.rule.certain for subpolicy in self._policy.subpolicies.values())
        if draws and (action != decisions.action).any():
            warn(
                "This policy draws at random and at-most moved some rows, so no propensity is known."
            )
            decisions.propensity = np.full(len(action), np.nan)
        decisions.action = action
        return decisions


def _check_discrete(policy: Agents, option: str, reason: str) -> None:
    if (kind := policy.spec.actions.kind) != "discrete":
        raise OptionError(f"This policy's actions are {kind}. Leave out {option}: {reason}.")


def _check_values(policy: Agents, training: Mapping[str, Any]) -> None:
    learned_values = training.get("algorithm") in _Q_LEARNERS
    for component in (c for subpolicy in policy.subpolicies.values() for c in subpolicy.components):
        scorer = component.scorer
        if scorer.sample or (scorer.kind == NETWORK and not learned_values):
            raise OptionError(
                "This policy holds the chances of actions, and predicts no values. Ask for "
                "probabilities in place of scores, or train with --algorithm linear, trees or cql."
            )


def _check_independent(policy: Agents, probabilities: bool) -> None:
    if any(subpolicy.sees_actions for subpolicy in policy.subpolicies.values()):
        raise OptionError(
            "This policy sees its earlier actions, so at-most cannot change them afterwards."
        )
    if probabilities:
        raise OptionError(
            "Under at-most a row's action depends on the other rows, so it has no probabilities "
            "of its own. Leave out one of the two."
        )


def _quotas(policy: Agents, given: Mapping[Any, int] | Sequence[str]) -> dict[int, int]:
    """The most rows for each label, by its position."""
    places = {spell(own): at for at, own in enumerate(getattr(policy.spec.actions, "labels", ()))}
    if isinstance(given, Mapping):
        given = [f"{spell(label)}={spell(count)}" for label, count in given.items()]
    quotas: dict[int, int] = {}
    for text in [given] if isinstance(given, str) else given:
        label, equals, count = text.rpartition("=")
        if not (equals and count.strip().isdecimal()):
            raise OptionError(f"at-most takes LABEL=N with a whole number N, not {text!r}.")
        if (place := places.get(label, places.get(label.strip()))) is None:
            hint = suggest(label, places, "actions")
            raise OptionError(f"at-most: the policy has no action {label!r}. {hint}")
        quotas[place] = min(int(count), quotas.get(place, int(count)))
    return quotas
