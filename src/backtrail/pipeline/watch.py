"""The watch: what the live policy's own logs show of it, against what it replaced and the start."""

from collections.abc import Callable
from functools import partial

from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import Study
from backtrail.evaluation.target import TargetPolicy
from backtrail.evaluation.terms import Terms
from backtrail.pipeline.cohorts import Cohorts, tallies
from backtrail.pipeline.config import Config
from backtrail.pipeline.layout import CLONE, Record, name_of_run
from backtrail.pipeline.live import whole_policy
from backtrail.pipeline.sequence import ALPHA, Evidence
from backtrail.pipeline.steps import StepContext, result_of
from backtrail.policy import Policy
from backtrail.spec import LogError

_THIN = ("exploration", "support", "neighbours", "overlap", "running_weights", "weights")
"""The checks that fail for want of exploration."""


class Watch:
    """One run's look at `policy`, which is the last of `stack`."""

    def __init__(
        self,
        context: StepContext,
        config: Config,
        cohorts: Cohorts,
        stack: tuple[int, ...],
        policy: Policy,
    ) -> None:
        self.context, self.state, self.stack = context, context.state["watch"], list(stack)
        self.live, self.limits = TargetPolicy("the live policy", [policy]), config.limits()
        self.sign = -1 if config.read.minimise else 1
        _, settings = result_of(context, "train")["line"]["settings"]
        if self.state.get("watching") != [self.stack, settings]:
            # Along a chain of promotions, the comparison with the clone goes on.
            is_promotion = self.state.get("watching") == [self.stack[:-1], settings]
            kept = {str(CLONE): self.state["tallies"].get(str(CLONE), [])} if is_promotion else {}
            self.state.update(watching=[self.stack, settings], since=context.run, tallies=kept)
        self.since = self.state["since"]
        self.first = max(self.since, cohorts.periods.start)
        self.study = cohorts.study(self.first)
        loaded = {run: whole_policy(context.project, run) for run in (*stack[-2:-1], CLONE)}
        self.earlier = {
            run: TargetPolicy(name_of_run(run), [own]) for run, own in loaded.items() if own
        }
        """The policy that it replaced, and then the clone, as far as they are still there."""
        self.doubts: dict[str, str] = {}

    def look(self) -> Record:
        found: Record = {"run": self.stack[-1], "stack": self.stack, "verdict": "unclear"}
        gains = {run: self._revised(str(run), partial(self._gain, run)) for run in self.earlier}
        rooms = {own.text: self._revised(own.text, partial(self._room, own)) for own in self.limits}
        find_loss = partial(shown_loss, since=self.since, limits=len(self.limits))
        losses = {run: loss for run, gain in gains.items() if (loss := find_loss(gain))}
        broken = [text for text, room in rooms.items() if find_loss(room)]
        found |= {"broken_limits": broken, "back_to": None}
        if not gains:
            return found | {"doubt": "No earlier policy is left to compare it with."}

        against = min(losses, key=lambda run: losses[run].mean, default=next(iter(gains)))
        shown = {run: losses.get(run, gain.since(self.since)) for run, gain in gains.items()}
        observed = shown[against]
        found |= {
            "against": against,
            "since": observed.tallies[0].period if observed.tallies else self.since,
            "observed": observed.interval(self.sign),
            "doubt": self.doubts.get(str(against)),
            "back_to": against if losses or broken else None,
        }
        if CLONE in shown:
            found["over_start"] = shown[CLONE].interval(self.sign)
        if losses or (observed.interval()["low"] or 0) > 0:
            found["verdict"] = "worse" if losses else "better"
        return found

    def _revised(self, name: str, find_terms: Callable[[Study], Terms | None]) -> Evidence:
        try:
            terms = self.study and find_terms(self.study)
        except LogError as error:  # Such as a policy that needs a column which is gone.
            terms, self.doubts[name] = None, str(error)
        evidence = Evidence.load(self.context.state["origin"], self.state["tallies"].get(name, []))
        evidence = evidence.revised(self.first, tallies(terms) if terms else [])
        self.state["tallies"][name] = evidence.dump()
        return evidence

    def _gain(self, run: int, study: Study) -> Terms | None:
        comparison = study.compare(self.live, self.earlier[run])
        if not comparison.problems:
            return comparison.terms
        problem = comparison.problems[0]
        opening = "Exploration is too thin to tell. " if problem.name in _THIN else ""
        self.doubts[str(run)] = opening + problem.detail
        return None

    def _room(self, limit: Limit, study: Study) -> Terms | None:
        if limit.relative and CLONE not in self.earlier:
            return None
        judged = study.limit(self.live, limit, self.earlier[CLONE] if limit.relative else None)
        return None if judged.value.low is None else judged.room


def shown_loss(gain: Evidence, since: int, limits: int = 0) -> Evidence | None:
    """The periods that show a loss, if those of the policy that is live `since` point that way too.

    The error is shared between two comparisons and the limits.
    """
    if not gain.since(since).tallies or not (-gain).shows_more_than(0, ALPHA / (2 + limits)):
        return None
    loss = -(-gain).strongest()
    return loss if loss.since(since).mean < 0 else None
