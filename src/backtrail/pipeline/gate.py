"""The anytime-valid gate: each period is judged by the policy that was trained just before it."""

from collections.abc import Mapping
from datetime import timedelta

import numpy as np

from backtrail.evaluation import Evaluation
from backtrail.evaluation.evaluating import evaluation_of
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import Study
from backtrail.evaluation.target import TargetPolicy
from backtrail.pipeline.cohorts import COHORT, STAGE, Cohorts, fresh, of_episodes, tallies
from backtrail.pipeline.config import Config
from backtrail.pipeline.layout import CLONE, Record, name_of_run
from backtrail.pipeline.live import whole_policy
from backtrail.pipeline.outlook import outlook
from backtrail.pipeline.sequence import Evidence, Tally
from backtrail.pipeline.steps import StepContext, result_of
from backtrail.policy import Policy

REPORT = "report.html"
_NO_NEW_USERS = (
    "The latest period has no new users. Those who return count again only with gamma = 0, and "
    "with logged propensities of actions that are drawn anew each time."
)


class Gate:
    """One run's look at the challengers. `rival` is the live run, or None for the logging policy."""

    def __init__(
        self,
        context: StepContext,
        config: Config,
        cohorts: Cohorts,
        candidate: Policy,
        rival: int | None,
        live: Policy | None,
    ) -> None:
        self.context, self.config, self.cohorts = context, config, cohorts
        self.candidate, self.rival = candidate, rival
        self.against = TargetPolicy(name_of_run(rival), [live]) if live else None
        self.state, self.line = context.state["gate"], result_of(context, "train")["line"]
        self.limits, self.margin = config.limits(), config.promotion.margin
        is_relative = rival is not None and any(limit.relative for limit in self.limits)
        self.logged = whole_policy(context.project, CLONE) if is_relative else None

    def judge(self) -> Record:
        """Bring the evidence up to date, and give the evaluate step's result."""
        if self.state.get("contest") != [self.rival, self.line["began"]]:
            self._restart()
        first, challengers = self._challengers()
        if (found := self._study(first, challengers)) is None:
            self._revised(first, [])
            return without_evidence(self._why_nothing_is_new(first), self.rival)
        study, target = found
        evaluation = evaluation_of(study, target, self.against, self.limits, self.logged)
        evaluation.report(self.context.out / REPORT)
        result = result_from(evaluation, self.rival)
        if self.state["needed"][:-1] == [self.rival]:  # It was compared with itself.
            result["evaluation"]["reasons"] = [
                "Newer policies are first tested on the next period."
            ]
            return result
        comparison = study.compare(target, self.against)
        evidence = self._revised(first, [] if comparison.problems else tallies(comparison.terms))
        rooms = {own.text: self._room(first, study, target, own) for own in self.limits}
        if evaluation.safe and (bound := evidence.lower_bound()) is not None:
            self._conclude(result, study, evidence, bound)
            result["objection"] = result.get("objection") or _broken_so_far(rooms)
        return result

    def _conclude(self, result: Record, study: Study, evidence: Evidence, bound: float) -> None:
        summary = result["summary"]
        summary["lower_bound"] = bound
        if bound > 0:
            summary["verdict"] = "better"
        if bound > self.margin:
            stretch = evidence.strongest(self.margin)
            summary["forecast"] = stretch.interval(study.episodes.sign)
            result["objection"] = self._objection(study, stretch)
        elif evidence.tallies[-1].period < self.cohorts.periods[-1]:
            result["evaluation"]["reasons"].insert(0, _NO_NEW_USERS)
        elif summary["verdict"] != "worse":
            days = self.config.schedule.length / timedelta(days=1)
            summary["outlook"] = outlook(evidence, study, self.margin, days)

    def _revised(self, first: int, found: list[Tally]) -> Evidence:
        evidence = Evidence.load(self.context.state["origin"], self.state["tallies"])
        self.state["tallies"] = (evidence := evidence.revised(first, found)).dump()
        return evidence

    def _room(self, first: int, study: Study, target: TargetPolicy, limit: Limit) -> Evidence:
        """What the challengers have left before this limit, in all periods so far."""
        judged, rooms = study.limit(target, limit, self.logged), self.state.setdefault("rooms", {})
        found = [] if judged.value.low is None else tallies(judged.room)
        room = Evidence.load(self.context.state["origin"], rooms.get(limit.text, []))
        rooms[limit.text] = (room := room.revised(first, found)).dump()
        return room

    def _restart(self) -> None:
        """Another rival, or other settings: no period that was judged before counts again."""
        *earlier, (_, newest) = self.line["frozen"]
        staged = self.context.run == self.line["began"] and self.line["staged"]
        since = earlier[-1][1] + 1 if earlier else newest + (not staged)
        self.state.clear()
        self.state.update(contest=[self.rival, self.line["began"]], since=since, tallies=[])
        self.state.update(staged=self.context.run if staged else None)

    def _challengers(self) -> tuple[int, dict[int, Policy]]:
        """The first period to judge anew, and each whole policy by the last period that it saw."""
        first = max(self.state["since"], self.cohorts.periods.start)
        frozen = self.line["frozen"]
        is_superseded = [later < first for _, later in frozen[1:]] + [False]
        needed = [entry for entry, gone in zip(frozen, is_superseded, strict=True) if not gone]
        if len(needed) > 2 and needed[0][0] == self.rival:  # It has no gain over itself.
            needed = needed[1:]
        self.state["needed"] = [run for run, _ in needed]
        loaded = {seen: whole_policy(self.context.project, run) for run, seen in needed}
        whole = {seen: policy for seen, policy in loaded.items() if policy is not None}
        earliest = min(whole)
        if self.state["staged"] and earliest == first == self.state["since"]:
            return first, whole
        return max(first, earliest + 1), whole

    def _study(
        self, first: int, challengers: Mapping[int, Policy]
    ) -> tuple[Study, TargetPolicy] | None:
        staged = challengers[first] if min(challengers) == first else None
        study = self.cohorts.staged_study(first, staged) if staged else self.cohorts.study(first)
        if study is None:
            return None
        stages = list(staged.stages) if staged else []
        cohort = of_episodes(study.episodes, COHORT)
        acting = len(stages) + np.searchsorted(list(challengers), cohort) - 1
        if staged:
            acting = np.where(cohort == first, of_episodes(study.episodes, STAGE), acting)
        return study, TargetPolicy("the challenger", [*stages, *challengers.values()], acting)

    def _why_nothing_is_new(self, first: int) -> str:
        if first > self.line["frozen"][-1][1]:
            return f"The first period that can test these policies is {first}."
        if first >= self.cohorts.periods.stop:
            return f"The rewards of period {first} are still coming in."
        return _NO_NEW_USERS

    def _objection(self, study: Study, stretch: Evidence) -> str | None:
        """The evidence is about earlier policies and periods. Does anything show that it is stale?"""
        high = stretch.since(stretch.tallies[-1].period).interval()["high"]
        if high is not None and high < 0:
            return "the latest period contradicts the earlier ones."
        own = TargetPolicy("this run's policy", [fresh(self.candidate)])
        terms = study.gains(own, self.against)
        if terms.estimate(terms.extras[COHORT] >= stretch.tallies[0].period).value <= 0:
            return "its forerunners are better, but this run's policy shows no gain at all."
        for limit in self.limits:
            if study.limit(own, limit, self.logged).holds is False:
                return f"this run's policy breaks the limit {limit.text}."
        return None


def _broken_so_far(rooms: Mapping[str, Evidence]) -> str | None:
    """Night after night, some window would pass by luck, so all periods together must agree."""
    for text, room in rooms.items():
        if room.tallies and room.mean < 0 and not room.shows_more_than(0):
            return f"the limit {text} holds in this window, but not over all periods so far."
    return None


def result_from(evaluation: Evaluation, rival: int | None) -> Record:
    found = evaluation.to_dict()
    summary = {key: found[key] for key in ("verdict", "value", "baseline", "difference")}
    return {"summary": summary | {"lower_bound": None, "against": rival}, "evaluation": found}


def without_evidence(reason: str, rival: int | None) -> Record:
    summary = {"verdict": "unclear", "lower_bound": None, "against": rival}
    return {"summary": summary, "evaluation": {"reasons": [reason]}}
