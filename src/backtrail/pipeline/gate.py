"""The anytime-valid gate: each period is judged by the policy that was trained just before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from backtrail.evaluation.evaluating import evaluation_of
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import Study
from backtrail.evaluation.target import TargetPolicy
from backtrail.pipeline.cohorts import COHORT, STAGE, Cohorts, fresh, of_episodes, tallies
from backtrail.pipeline.layout import Record, name_of_run
from backtrail.pipeline.live import whole_policy
from backtrail.pipeline.outlook import outlook
from backtrail.pipeline.sequence import Evidence
from backtrail.policy import Policy

_NO_NEW_USERS = (
    "The latest period has no new users. Those who return count again only with gamma = 0, and "
    "with logged propensities of actions that are drawn anew each time."
)


@dataclass(frozen=True, kw_only=True)
class Gate:
    """One run's look at the challengers. `state` is what the run before left, and is changed."""

    project: Path
    run: int
    state: dict[str, Any]
    origin: int
    cohorts: Cohorts
    candidate: Policy
    line: Mapping[str, Any]
    """The train step's account of the runs since its settings last changed."""
    rival: int | None
    """The live run, or None for the logging policy."""
    logged: Policy | None
    """What a limit's `logged` stands for, if not the logging policy."""
    limits: Sequence[Limit]
    margin: float
    days_per_period: float

    def judge(self, report: Path) -> Record:
        """Bring the evidence up to date, and give the evaluate step's result."""
        if self.state.get("contest") != [self.rival, self.line["began"]]:
            self._restart()
        evidence = Evidence.load(self.origin, self.state["tallies"])
        first, challengers = self._challengers()
        study, target = self._study(first, challengers)
        if study is None or target is None:
            self.state["tallies"] = evidence.revised(first, ()).dump()
            return self._nothing_new(first)
        against = None
        if self.rival is not None and (live := whole_policy(self.project, self.rival)):
            against = TargetPolicy(name_of_run(self.rival), [live])
        evaluation = evaluation_of(study, target, against, self.limits, self.logged)
        evaluation.report(report)
        comparison, found = study.compare(target, against), evaluation.to_dict()
        is_rival = self.state["needed"][:-1] == [self.rival]
        is_evidence = not (is_rival or comparison.problems)
        evidence = evidence.revised(first, tallies(comparison.terms) if is_evidence else ())
        self.state["tallies"] = evidence.dump()

        summary = {key: found[key] for key in ("verdict", "value", "baseline", "difference")}
        summary |= {"lower_bound": None, "against": self.rival}
        result: Record = {"summary": summary, "evaluation": found}
        if is_rival:
            found["reasons"].insert(0, "Newer policies are first tested on the next period.")
        if not is_evidence or not evidence.is_enough:
            return result
        if not all(each["holds"] for each in found["limits"]):
            return result
        summary["lower_bound"] = bound = evidence.lower_bound()
        if bound is not None and bound > 0:
            summary["verdict"] = "better"
        if bound is not None and bound > self.margin:
            stretch = evidence.strongest(self.margin)
            summary["forecast"] = stretch.interval(study.episodes.sign)
            result["objection"] = self._objection(study, against, stretch)
        elif evidence.tallies[-1].period < self.cohorts.periods[-1]:
            found["reasons"].insert(0, _NO_NEW_USERS)
        elif summary["verdict"] != "worse":
            summary["outlook"] = outlook(evidence, study, self.margin, self.days_per_period)
        return result

    def _restart(self) -> None:
        """Another rival, or other settings: no period that was judged before counts again."""
        *earlier, (_, newest) = self.line["frozen"]
        staged = self.run == self.line["began"] and self.line["staged"]
        since = earlier[-1][1] + 1 if earlier else newest + (not staged)
        self.state.clear()
        self.state.update(contest=[self.rival, self.line["began"]], since=since, tallies=[])
        self.state.update(staged=self.run if staged else None)

    def _challengers(self) -> tuple[int, dict[int, Policy]]:
        """The first period to judge anew, and each whole policy by the last period that it saw."""
        first = max(self.state["since"], self.cohorts.periods.start)
        frozen = self.line["frozen"]
        is_superseded = [later < first for _, later in frozen[1:]] + [False]
        needed = [entry for entry, gone in zip(frozen, is_superseded, strict=True) if not gone]
        if len(needed) > 2 and needed[0][0] == self.rival:  # It has no gain over itself.
            needed = needed[1:]
        self.state["needed"] = [run for run, _ in needed]
        loaded = {seen: whole_policy(self.project, run) for run, seen in needed}
        whole = {seen: policy for seen, policy in loaded.items() if policy is not None}
        earliest = min(whole)
        if self.state["staged"] and earliest == first == self.state["since"]:
            return first, whole
        return max(first, earliest + 1), whole

    def _study(
        self, first: int, challengers: Mapping[int, Policy]
    ) -> tuple[Study | None, TargetPolicy | None]:
        staged = challengers[first] if min(challengers) == first else None
        study = self.cohorts.staged_study(first, staged) if staged else self.cohorts.study(first)
        if study is None:
            return None, None
        stages = list(staged.stages) if staged else []
        cohort = of_episodes(study.episodes, COHORT)
        acting = len(stages) + np.searchsorted(list(challengers), cohort) - 1
        if staged:
            acting = np.where(cohort == first, of_episodes(study.episodes, STAGE), acting)
        return study, TargetPolicy("the challenger", [*stages, *challengers.values()], acting)

    def _nothing_new(self, first: int) -> Record:
        if first > self.line["frozen"][-1][1]:
            why = f"The first period that can test these policies is {first}."
        elif first >= self.cohorts.periods.stop:
            why = f"The rewards of period {first} are still coming in."
        else:
            why = _NO_NEW_USERS
        summary = {"verdict": "unclear", "lower_bound": None, "against": self.rival}
        return {"summary": summary, "evaluation": {"reasons": [why]}}

    def _objection(
        self, study: Study, against: TargetPolicy | None, stretch: Evidence
    ) -> str | None:
        """The evidence is about earlier policies and periods. Does anything show that it is stale?"""
        high = stretch.since(stretch.tallies[-1].period).interval()["high"]
        if high is not None and high < 0:
            return "the latest period contradicts the earlier ones."
        own = TargetPolicy("this run's policy", [fresh(self.candidate)])
        terms = study.gains(own, against)
        if terms.estimate(terms.extras[COHORT] >= stretch.tallies[0].period).value <= 0:
            return "its forerunners are better, but this run's policy shows no gain at all."
        for limit in self.limits:
            if study.limit(own, limit, self.logged).holds is False:
                return f"this run's policy breaks the limit {limit.text}."
        return None
