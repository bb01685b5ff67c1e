"""All that is worked out about one judged policy, each part only when it is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import Episodes
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.study import Study, one_thread
from backtrail.evaluation.tables import among_actions_of
from backtrail.evaluation.target import TargetPolicy
from backtrail.explanation.budget import budget_curve
from backtrail.explanation.choices import Shares, excerpt, importance
from backtrail.explanation.imitation import Imitation, can_imitate
from backtrail.explanation.segments import Segments
from backtrail.policy import Policy
from backtrail.spec.plain import plain

_ROWS = 20_000
"""Shares, rules and importance describe this many rows. Gains rest on all."""
_DRIVERS, _PANELS = 20, 4
_ROW = ":row"


@dataclass(frozen=True, eq=False)
class Analysis:
    """What a policy does is told of the policy itself. What it gains is judged with its stages."""

    study: Study
    target: TargetPolicy
    against: TargetPolicy | None = None
    by: Sequence[str] = ()
    depth: int | None = None
    is_seen: bool = False
    """Whether the policy has learned from all these episodes, so that they can show no gain."""

    @cached_property
    def policy(self) -> Policy:
        return among_actions_of(self.study.episodes, self.target.policies[-1])

    @cached_property
    def comparison(self) -> Comparison:
        return self.study.compare(self.target, self.against)

    @cached_property
    def shown(self) -> Episodes:
        episodes = self.study.episodes
        numbered = episodes.replace(extras={**episodes.extras, _ROW: np.arange(episodes.rows)})
        return excerpt(numbered, _ROWS, self.study.steps.seed)

    @cached_property
    def shares(self) -> Shares:
        return Shares.of(self.policy, self.shown, self.study.steps.seed)

    @cached_property
    def importance(self) -> dict[str, float]:
        return importance(self.policy, self.shown, self.study.steps.seed)

    @cached_property
    def segments(self) -> tuple[list[dict[str, Any]], list[str]]:
        """For each column its segments, and notes on them."""
        own = self.comparison
        if self.target.acting is not None:
            own = self.study.compare(
                TargetPolicy(self.target.name, self.target.policies[-1:]), self.against
            )
        described = self.shown.extras[_ROW]
        segments = Segments(self.study, self.comparison, own, self.shares, described, self.is_seen)
        panels = segments.asked(self.by) if self.by else segments.found(self.importance)
        return panels, list(segments.notes)

    @cached_property
    def imitation(self) -> Imitation | None:
        if not can_imitate(self.policy):
            return None
        return Imitation(
            self.policy, self.shown, self.depth, self.study.steps.seed, self.importance
        )

    @cached_property
    def rules(self) -> dict[str, Any]:
        """The rules, their gain, and the share of the policy's gain that this is."""
        gain, kept, imitation = Interval(), None, self.imitation
        if imitation is None:
            return {
                "rules": [],
                "rules_gain": gain.to_dict(),
                "kept": None,
                "agreement": None,
                "exact": False,
            }
        rules = self.comparison
        if not imitation.is_exact and not self.is_seen:
            stages = [*map(imitation.of_stage, self.target.policies[:-1]), imitation.policy]
            rules = self.study.compare(
                TargetPolicy("the rules", stages, self.target.acting), self.against
            )
        gain = Interval() if self.is_seen else rules.shown()[2]
        whole = self.comparison.shown()[2]
        # A share of a gain that may be none would mislead.
        if gain.low is not None and whole.low is not None and whole.low > 0:
            kept = rules.difference.value / self.comparison.difference.value
        return {
            "rules": imitation.rules,
            "rules_gain": self._signed(gain),
            "kept": kept,
            "agreement": imitation.agreement,
            "exact": imitation.is_exact,
        }

    def _against_untargeted(self) -> dict[str, Any] | None:
        """Under a limit, the rival to personalising is the same shares of actions given at random."""
        policy, steps = self.comparison.target.policy, self.study.steps
        if policy.choices is None or self.comparison.withheld:
            return None
        chosen, allowed = policy.choices.by_label, steps.episodes.observations_allowed()
        chances = np.average(chosen[: len(steps)], axis=0, weights=steps.row_weight) + 1e-12
        chances = chances * (np.ones(chosen.shape) if allowed is None else allowed)
        chances /= np.maximum(chances.sum(axis=1, keepdims=True), 1e-100)
        comparison = self.study.compare(policy, self.study.choosing("the same shares", chances))
        return {"difference": self._signed(comparison.shown()[2]), "verdict": comparison.verdict}

    def _signed(self, gain: Interval) -> dict[str, float | None]:
        return (-gain if self.study.episodes.minimise else gain).to_dict()

    def details(self, limits: list[str]) -> dict[str, Any]:
        """What a report shows beyond the verdict."""
        with one_thread():
            drivers = list(self.importance.items())[:_DRIVERS]
            is_discrete = self.study.episodes.spec.actions.kind == "discrete"
            found: dict[str, Any] = {
                "actions": {
                    "kind": "discrete" if is_discrete else "continuous",
                    "labels": self.shares.labels,
                    **self.shares.among(),
                },
                **self.rules,
                "explore": max(subpolicy.explore for subpolicy in self.policy.subpolicies.values()),
                "segments": self.segments[0][: len(self.by) or _PANELS],
                "segment_notes": self.segments[1],
                "drivers": [{"feature": name, "importance": value} for name, value in drivers],
                "untargeted": None,
                "budget": None,
            }
            if is_discrete and not self.is_seen and self.study.models.descriptions is None:
                found["untargeted"] = self._against_untargeted() if limits else None
                found["budget"] = budget_curve(self.study, self.target, self.comparison, limits)
        return plain(found)  # type: ignore[no-any-return]
