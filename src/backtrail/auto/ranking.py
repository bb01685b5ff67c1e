"""Choosing among trained candidates by a pessimistic estimate of their gain."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from backtrail.auto.candidates import CLONE
from backtrail.episodes import Episodes
from backtrail.evaluation.contenders import Contender
from backtrail.evaluation.intervals import Interval, Spread
from backtrail.evaluation.study import Study
from backtrail.evaluation.summary import shown
from backtrail.evaluation.verdict import Comparison
from backtrail.policy import Policy, mix

GREEDY_CLONE = "greedy clone"
_ALPHA = 0.05
_MIXED = 2
_SHARES = (0.5, 0.2)
_LONG = 20


@dataclass(frozen=True, eq=False)
class Entry:
    """A candidate, as it would be saved."""

    name: str
    algorithm: str
    policy: Policy | None
    gain: Spread | None = None
    withheld: bool = False
    note: str = ""
    """Why it cannot win on evidence, if so."""

    @property
    def score(self) -> float | None:
        """The gain, less one standard error and any room for bias."""
        if self.gain is None or self.note:
            return None
        return self.gain.value - self.gain.error - self.gain.slack

    @property
    def proven(self) -> bool:
        return self.gain is not None and not self.note and self.gain.bounds(_ALPHA)[0] > 0

    @property
    def harmful(self) -> bool:
        return self.gain is not None and not self.note and self.gain.bounds(_ALPHA)[1] < 0

    def row(self, chosen: bool) -> dict[str, Any]:
        gain = Interval().to_dict() if self.gain is None else shown(self.gain, self.withheld)
        return {
            "name": self.name,
            "algorithm": self.algorithm,
            "difference": gain,
            "score": self.score,
            "chosen": chosen,
            "note": self.note,
        }


def greedy_is_safer(episodes: Episodes) -> bool:
    """Whether a clone should take its likeliest action, where no evidence says which is better.

    Over long episodes or continuous actions, the logger's randomness is noise whose slips add up.
    Elsewhere the faithful clone is the one sure to do as well as the logger.
    """
    if episodes.spec.actions.kind != "discrete":
        return True
    propensity = episodes.propensity
    if propensity is not None and np.ptp(propensity) < 1e-3:
        return bool(propensity[0] > 0.999)  # Otherwise uniform, with no likeliest action.
    return bool(episodes.lengths.mean() >= _LONG)


def rank(
    study: Study, trained: Mapping[str, Policy], sample: bool, deadline: float | None
) -> tuple[list[Entry], Entry]:
    """All candidates with their mixtures, and the winner."""

    def judge(name: str, policy: Policy) -> Entry:
        algorithm = policy.training["algorithm"]
        comparison = Comparison(study, study.side(Contender(name, policy)), study.logger)
        failed = dict.fromkeys(check.name.replace("_", " ") for check in comparison.problems)
        note = f"cannot be judged: {', '.join(failed)}" if failed else ""
        return Entry(name, algorithm, policy, comparison.difference, comparison.withheld, note)

    anchor = judge(CLONE, trained[CLONE].with_rule(sample=True))
    entries = [anchor]
    if not sample:
        entries.append(greedy := judge(GREEDY_CLONE, trained[CLONE]))
        deterministic = study.behaviour.flaw is not None and study.steps.episodes.propensity is None
        if (deterministic or greedy_is_safer(study.steps.episodes)) and not greedy.harmful:
            anchor = greedy
    learned = [judge(name, policy) for name, policy in trained.items() if name != CLONE]
    entries += learned
    assert anchor.policy is not None
    for entry in sorted(learned, key=lambda e: -e.gain.value if e.gain else 0)[:_MIXED]:
        for share in _SHARES:
            in_time = deadline is None or time.time() < deadline
            if in_time and entry.policy and _alike(entry.policy, anchor.policy):
                mixture = mix([(share, entry.policy), (1 - share, anchor.policy)])
                entries.append(judge(f"{share:.0%} {entry.name} + {anchor.name}", mixture))
    # The faithful clone cannot beat the logger, however lucky its estimate.
    proven = [entry for entry in entries[1:] if entry.proven]
    return entries, max(proven, key=lambda entry: entry.score or 0, default=anchor)


def _alike(one: Policy, other: Policy) -> bool:
    return one.deciders.keys() == other.deciders.keys() and all(
        decider.coding == other.deciders[name].coding for name, decider in one.deciders.items()
    )
