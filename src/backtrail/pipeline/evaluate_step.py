"""The evaluate step: the run's policy before one of the two gates, and the watch on the live one."""

from typing import Any

from backtrail import cluster
from backtrail.evaluation import evaluate
from backtrail.evaluation.study import one_thread
from backtrail.logs import Logs
from backtrail.pipeline import window
from backtrail.pipeline.cohorts import Cohorts
from backtrail.pipeline.config import Config
from backtrail.pipeline.gate import REPORT, Gate, result_from, without_evidence
from backtrail.pipeline.layout import CLONE, Record, name_of_run
from backtrail.pipeline.live import read_promotions, whole_policy
from backtrail.pipeline.steps import Skip, StepContext, result_of
from backtrail.pipeline.watch import Watch
from backtrail.policy import Policy
from backtrail.spec import LogError

STATE: dict[str, Any] = {"origin": None, "gate": {}, "watch": {}}
"""`origin` is the first period that was judged, from which shares of the error are counted."""
HELD_OUT_ALPHA = 0.05 / 30
"""Per run. Chances of events add up at worst, however they depend on each other, so any 30 runs
together risk 5% although their windows overlap."""


def evaluate_step(
    context: StepContext, config: Config, logs: Logs, candidate: Policy, held_out: float
) -> Record:
    promotions, trained = read_promotions(context.project), result_of(context, "train")
    rival, training, promotion = promotions.live, config.training, config.promotion
    live = None if rival is None else whole_policy(context.project, rival)
    watched = live if rival != CLONE and config.is_watched else None
    if promotion.rule == "always" and not watched:
        raise Skip("The rule 'always' needs no evidence.")
    if "line" not in trained:
        raise Skip("An earlier release trained this run's policy.")
    periods = config.schedule.window_of(context.run)
    context.state["origin"] = context.state["origin"] or periods[-1]

    result: Record = {"summary": {}}
    with cluster.optional(training.ray, training.workers) as machines, one_thread():
        options: dict[str, Any] = {
            "gamma": candidate.gamma,
            "horizon": promotion.horizon,
            "effect_steps": promotion.effect_steps,
            "seed": training.seed,
            "memory": training.memory,
            "executor": machines.executor,
        }
        complete = range(periods.start, trained["complete"] + 1)
        cohorts = Cohorts(logs, complete, [*filter(None, [candidate, live])], **options)
        try:
            if held_out:
                unseen = window.held_out(logs, held_out, trained["shares"])
                limits = [limit.text for limit in config.limits()]
                evaluation = evaluate(candidate, unseen, against=live, limit=limits, **options)
                evaluation.report(context.out / REPORT)
                result = result_from(evaluation, rival)
                result["summary"]["lower_bound"] = evaluation.lower_bound(HELD_OUT_ALPHA)
            elif promotion.rule != "always":
                result = Gate(context, config, cohorts, candidate, rival, live).judge()
        except LogError as error:  # Such as a live policy that needs a column which is gone.
            result = without_evidence(f"The policy could not be evaluated: {error}", rival)
        if watched:
            watch = Watch(context, config, cohorts, promotions.stack, watched)
            result["summary"]["watch"] = watch.look()
    if rival is not None and live is None:
        result["warnings"] = [
            f"{name_of_run(rival).capitalize()} is live but damaged, so the logging policy stands "
            "in for it. Choose another with `backtrail rollback` or `promote`."
        ]
    return result
