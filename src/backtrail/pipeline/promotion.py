"""The steps that judge a run's policy and decide whether it goes live, and the switch by hand."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from backtrail.pipeline.config import Config, Promotion
from backtrail.pipeline.history import started_runs
from backtrail.pipeline.layout import ProjectError, policy_folder
from backtrail.pipeline.live import Promotions, holding_switch, read_promotions, switch
from backtrail.pipeline.steps import Skip, StepContext
from backtrail.spec import LogError, PolicyError

if TYPE_CHECKING:
    from backtrail.logs import Logs
    from backtrail.policy import Policy

FALSE_PROMOTION_CHANCE = 0.05 / 30
"""Per run. Chances of events add up at worst, however they depend on each other, so any 30 runs
together risk 5% although their windows overlap."""


def evaluate_step(
    context: StepContext, config: Config, policy: "Policy", held_out: "Logs"
) -> dict[str, Any]:
    """Compare the run's policy with the live one, or else with the logging policy."""
    from backtrail import jobs
    from backtrail.policy import load

    live = read_promotions(context.project).live
    try:
        evaluation = jobs.evaluate(
            policy,
            held_out,
            against=None if live is None else load(policy_folder(context.project, live)),
            horizon=config.promotion.horizon,
            seed=config.training.seed,
            memory=config.training.memory,
            ray=config.training.ray,
            workers=config.training.workers,
        )
    except LogError as error:  # Such as a live policy that needs a column which is gone.
        raise Skip(f"The policy could not be evaluated: {error}") from None
    evaluation.report(context.out / "report.html")
    found = evaluation.to_dict()
    summary = {key: found[key] for key in ("verdict", "value", "baseline", "difference")}
    bound = evaluation.lower_bound(FALSE_PROMOTION_CHANCE)
    return {"summary": summary | {"lower_bound": bound, "against": live}, "evaluation": found}


def promote_step(context: StepContext, promotion: Promotion) -> dict[str, Any]:
    trained, judged = context.input("train"), context.input("evaluate")
    assert trained is not None
    with holding_switch(context.project) as promotions:
        promote, reason = decide(promotion, trained.result["unsafe"], judged and judged.result)
        if context.run in promotions.ever:  # A kill came after the switch, or a person was quicker.
            reason = reason if promote else "Promoted by hand."
        elif promote and judged and judged.result["summary"]["against"] != promotions.live:
            reason = "Not promoted: the live policy was switched by hand during the run."
        elif promote:
            switch(context.project, promotions.adding(context.run))
    return {"summary": {"reason": reason}}


def decide(promotion: Promotion, unsafe: list[str], judged: Any) -> tuple[bool, str]:
    """Whether to promote, and why, from the unsafe changes and the result of `evaluate_step`."""
    if unsafe:
        return False, f"Not promoted, because the data changed. {' '.join(unsafe)}"
    if promotion.rule == "always":
        return True, "Promoted, as the rule is 'always'."
    if promotion.rule == "manual":
        return False, "Waiting for `backtrail promote`, as the rule is 'manual'."
    if judged is None:
        return False, "Not promoted: the policy could not be evaluated."
    summary = judged["summary"]
    rival = (
        f"the policy of run {summary['against']}" if summary["against"] else "the logging policy"
    )
    if summary["verdict"] != "better":
        why = " ".join(judged["evaluation"]["reasons"][:1])
        return False, f"Not promoted: against {rival}, the verdict is {summary['verdict']}. {why}"
    bound, margin = summary["lower_bound"], promotion.margin
    if bound is None or bound <= margin:
        return False, (
            f"Not promoted: it looks better than {rival}, but allowing for repeated testing, "
            f"the gain is not surely above the margin of {margin:g}."
        )
    return True, f"Promoted: it is better than {rival} by at least {bound:.3g}."


def promote_by_hand(project: Path, run: int | None) -> None:
    """Make a run's policy live, or else the latest one."""
    if not started_runs(project):
        raise ProjectError(f"{project} has no runs yet. Start with: backtrail run {project}")
    with holding_switch(project) as promotions:
        trained = [n for n in started_runs(project) if policy_folder(project, n).is_dir()]
        if not trained:
            raise ProjectError(f"No run of {project} has trained a policy yet.")
        chosen = trained[-1] if run is None else run
        if chosen not in trained:
            latest = ", ".join(map(str, trained[-10:]))
            raise ProjectError(
                f"Run {chosen} has no policy: it was skipped, pruned or never started. "
                f"The latest runs that have one are: {latest}."
            )
        if chosen != promotions.live:
            _switch_if_whole(project, promotions.adding(chosen))


def roll_back(project: Path, clear: bool) -> None:
    """Undo the latest promotion, or with `clear` all of them."""
    if read_promotions(project).live is None:
        raise ProjectError(f"{project} has no live policy, so there is nothing to roll back.")
    with holding_switch(project) as promotions:
        earlier = () if clear else promotions.stack[:-1]
        if not clear and not (earlier and policy_folder(project, earlier[-1]).is_dir()):
            problem = f"that of run {earlier[-1]} was pruned" if earlier else "none was live before"
            raise ProjectError(
                f"There is no policy to go back to from run {promotions.live}'s: {problem}. Choose one "
                "with `promote --run N`, or leave none live with `rollback --clear`."
            )
        _switch_if_whole(project, Promotions(earlier, promotions.ever))


def _switch_if_whole(project: Path, promotions: Promotions) -> None:
    from backtrail.policy import load

    if promotions.live is not None:
        try:
            load(policy_folder(project, promotions.live))
        except PolicyError as error:
            raise ProjectError(
                f"{error} Nothing was switched; `promote --run N` makes another run's policy live."
            ) from None
    switch(project, promotions)
