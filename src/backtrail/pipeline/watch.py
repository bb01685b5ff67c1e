"""The watch: what the live policy's own logs show of it, against what it replaced and the start."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import Study
from backtrail.evaluation.target import TargetPolicy
from backtrail.pipeline.cohorts import Cohorts, tallies
from backtrail.pipeline.layout import CLONE, Record, name_of_run
from backtrail.pipeline.live import whole_policy
from backtrail.pipeline.sequence import ALPHA, Evidence, Tally
from backtrail.policy import Policy
from backtrail.spec import LogError

_THIN = ("exploration", "support", "overlap", "running_weights", "weights")
"""The checks that fail for want of exploration."""


@dataclass(frozen=True, kw_only=True)
class Watch:
    """One run's look at the last policy of `stack`. `state` is what the run before left, and is changed."""

    project: Path
    run: int
    state: dict[str, Any]
    origin: int
    cohorts: Cohorts
    stack: tuple[int, ...]
    policy: Policy
    limits: Sequence[Limit]
    sign: int
    """-1 where less reward is better."""
    _doubts: dict[int, str] = field(default_factory=dict)
    """Why the comparison with a run's policy could not be made."""

    @property
    def _first(self) -> int:
        return int(max(self.state["since"], self.cohorts.periods.start))

    def look(self) -> Record:
        if self.state.get("stack") != list(self.stack):
            self._restart()
        replaced = self.stack[-2] if len(self.stack) > 1 else CLONE
        others = {run: whole_policy(self.project, run) for run in (replaced, CLONE)}
        study, live = (
            self.cohorts.study(self._first),
            TargetPolicy("the live policy", [self.policy]),
        )
        gains = {
            run: self._revised(str(run), self._gains(study, live, run, policy))
            for run, policy in others.items()
        }
        rooms = {
            limit.text: self._revised(limit.text, self._room(study, live, limit, others[CLONE]))
            for limit in self.limits
        }
        find_loss = partial(shown_loss, since=self.state["since"], limits=len(self.limits))
        losses = {run: loss for run, gain in gains.items() if (loss := find_loss(gain))}
        broken = [text for text, room in rooms.items() if find_loss(room)]
        shown = {
            run: losses.get(run, gain.since(self.state["since"])) for run, gain in gains.items()
        }
        best = min(losses, key=lambda run: losses[run].mean, default=None)
        against = replaced if replaced in losses or best is None else best
        observed = shown[against]
        low = observed.interval()["low"]
        found: Record = {
            "run": self.stack[-1],
            "stack": list(self.stack),
            "verdict": "worse" if losses else "better" if low and low > 0 else "unclear",
            "against": against,
            "since": observed.tallies[0].period if observed.tallies else self.state["since"],
            "observed": observed.interval(self.sign),
            "over_start": shown[CLONE].interval(self.sign),
            "broken_limits": broken,
            "doubt": None if losses else self._doubts.get(against),
            "back_to": best,
        }
        if best is None and broken:
            found["back_to"] = next((run for run, policy in others.items() if policy), None)
        return found

    def _restart(self) -> None:
        """Along a chain of promotions, the comparison with the clone goes on."""
        is_promotion = self.state.get("stack") == list(self.stack[:-1])
        kept = self.state["tallies"].get(str(CLONE), []) if is_promotion else []
        self.state.update(stack=list(self.stack), since=self.run, tallies={str(CLONE): kept})

    def _revised(self, name: str, found: list[Tally]) -> Evidence:
        stored = self.state["tallies"].get(name, [])
        evidence = Evidence.load(self.origin, stored).revised(self._first, found)
        self.state["tallies"][name] = evidence.dump()
        return evidence

    def _gains(
        self, study: Study | None, live: TargetPolicy, run: int, other: Policy | None
    ) -> list[Tally]:
        if other is None:
            self._doubts[run] = (
                f"There is nothing to compare it with: {name_of_run(run)} is missing."
            )
        if other is None or study is None:
            return []
        try:
            comparison = study.compare(live, TargetPolicy(name_of_run(run), [other]))
        except LogError as error:  # Such as a policy that needs a column which is gone.
            self._doubts[run] = str(error)
            return []
        if not comparison.problems:
            return tallies(comparison.terms)
        problem = comparison.problems[0]
        opening = "Exploration is too thin to tell. " * (problem.name in _THIN)
        self._doubts[run] = opening + problem.detail
        return []

    def _room(
        self, study: Study | None, live: TargetPolicy, limit: Limit, clone: Policy | None
    ) -> list[Tally]:
        if study is None or (limit.relative and (clone is None or CLONE in self._doubts)):
            return []
        logged = TargetPolicy(name_of_run(CLONE), [clone]) if clone and limit.relative else None
        judged = study.limit(live, limit, logged)
        return [] if judged.value.low is None else tallies(judged.room)


def shown_loss(gain: Evidence, since: int, limits: int = 0) -> Evidence | None:
    """The periods that show a loss, if those of the policy that is live `since` point that way too.

    The error is shared between two comparisons and the limits.
    """
    if not gain.since(since).tallies or not (-gain).shows_more_than(0, ALPHA / (2 + limits)):
        return None
    loss = -(-gain).strongest()
    return loss if loss.since(since).mean < 0 else None
