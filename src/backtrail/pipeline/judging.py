"""The evaluate step: the run's policy before one of the two gates, and the watch on the live one."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from backtrail import cluster
from backtrail.evaluation import evaluate
from backtrail.evaluation.limits import Limit
from backtrail.evaluation.study import one_thread
from backtrail.logs import Logs
from backtrail.pipeline import window
from backtrail.pipeline.cohorts import Cohorts
from backtrail.pipeline.config import Config
from backtrail.pipeline.gate import Gate
from backtrail.pipeline.layout import CLONE, Record, name_of_run
from backtrail.pipeline.live import read_promotions, whole_policy
from backtrail.pipeline.steps import Skip, StepContext
from backtrail.pipeline.watch import Watch
from backtrail.policy import Policy
from backtrail.spec import LogError

STATE: dict[str, Any] = {"origin": None, "gate": {}, "watch": {}}
"""`origin` is the first period that was judged, from which shares of the error are counted."""
HELD_OUT_ALPHA = 0.05 / 30
"""Per run. Chances of events add up at worst, however they depend on each other, so any 30 runs
together risk 5% although their windows overlap."""


@dataclass
class Judging:
    context: StepContext
    config: Config
    logs: Logs
    candidate: Policy
    trained: Mapping[str, Any]
    """The train step's result."""
    held_out: float

    def __post_init__(self) -> None:
        self.stack = read_promotions(self.context.project).stack
        self.live_run = self.stack[-1] if self.stack else None
        project = self.context.project
        self.live = None if self.live_run is None else whole_policy(project, self.live_run)
        self.limits = limits_of(self.config)
        self.report = self.context.out / "report.html"

    def __call__(self) -> Record:
        is_gated = self.config.promotion.rule != "always"
        is_watched = self.live and self.live_run != CLONE and watches(self.config)
        if not is_gated and not is_watched:
            raise Skip("The rule 'always' needs no evidence.")
        state, training = self.context.state, self.config.training
        state["origin"] = state["origin"] or self.config.schedule.window_of(self.context.run)[-1]
        with cluster.optional(training.ray, training.workers) as machines, one_thread():
            self.executor = machines.executor
            result = self._gate() if is_gated else {"summary": {}}
            if is_watched:
                result["summary"]["watch"] = self._watch()
        if self.live_run is not None and self.live is None:
            result["warnings"] = [
                f"{name_of_run(self.live_run).capitalize()} is live but damaged, so the logging "
                "policy stands in for it. Choose another with `backtrail rollback` or `promote`."
            ]
        return result

    def _gate(self) -> Record:
        try:
            return self._on_held_out() if self.held_out else self._on_new_periods()
        except LogError as error:  # Such as a live policy that needs a column which is gone.
            raise Skip(f"The policy could not be evaluated: {error}") from None

    @property
    def _options(self) -> dict[str, Any]:
        promotion, training = self.config.promotion, self.config.training
        return {
            "gamma": self.candidate.gamma,
            "horizon": promotion.horizon,
            "effect_steps": promotion.effect_steps,
            "seed": training.seed,
            "memory": training.memory,
            "executor": self.executor,
        }

    @cached_property
    def _cohorts(self) -> Cohorts:
        first = self.config.schedule.window_of(self.context.run).start
        policies = [policy for policy in (self.candidate, self.live) if policy]
        periods = range(first, self.trained["complete"] + 1)
        return Cohorts(self.logs, periods, policies, **self._options)

    def _on_held_out(self) -> Record:
        unseen = window.held_out(self.logs, self.held_out, self.trained["shares"])
        limits = [limit.text for limit in self.limits]
        evaluation = evaluate(
            self.candidate, unseen, against=self.live, limit=limits, **self._options
        )
        evaluation.report(self.report)
        found = evaluation.to_dict()
        summary = {key: found[key] for key in ("verdict", "value", "baseline", "difference")}
        summary |= {"lower_bound": evaluation.lower_bound(HELD_OUT_ALPHA), "against": self.live_run}
        return {"summary": summary, "evaluation": found}

    def _on_new_periods(self) -> Record:
        context = self.context
        is_relative = self.stack and any(limit.relative for limit in self.limits)
        gate = Gate(
            project=context.project,
            run=context.run,
            state=context.state["gate"],
            origin=context.state["origin"],
            cohorts=self._cohorts,
            candidate=self.candidate,
            line=self.trained["line"],
            rival=self.live_run,
            logged=whole_policy(context.project, CLONE) if is_relative else None,
            limits=self.limits,
            margin=self.config.promotion.margin,
            days_per_period=self.config.schedule.length / timedelta(days=1),
        )
        return gate.judge(self.report)

    def _watch(self) -> Record:
        assert self.live is not None
        context = self.context
        watch = Watch(
            project=context.project,
            run=context.run,
            state=context.state["watch"],
            origin=context.state["origin"],
            cohorts=self._cohorts,
            stack=self.stack,
            policy=self.live,
            limits=self.limits,
            sign=-1 if self.config.read.minimise else 1,
        )
        return watch.look()


def limits_of(config: Config) -> list[Limit]:
    return [*map(Limit.parse, dict.fromkeys([*config.training.limit, *config.promotion.limit]))]


def watches(config: Config) -> bool:
    """A simulation that promotes without evidence has the played return to go by."""
    promotion = config.promotion
    return not (config.simulation and promotion.rule == "always") or promotion.rollback
