"""The step that decides what goes live, and the switch by hand."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from backtrail.pipeline.config import Promotion
from backtrail.pipeline.history import started_runs
from backtrail.pipeline.layout import CLONE, ProjectError, Record, name_of_run, policy_folder
from backtrail.pipeline.live import (
    Promotions,
    holding_switch,
    read_promotions,
    switch,
    whole_policy,
)
from backtrail.pipeline.steps import StepContext, result_of
from backtrail.pipeline.wording import alarm
from backtrail.spec import PolicyError


def promote_step(
    context: StepContext,
    promotion: Promotion,
    freeze_clone: Callable[[StepContext, bool], list[str]],
) -> Record:
    """`freeze_clone` is told whether this run is about to promote."""
    evaluated = context.input("evaluate")
    judged: Any = evaluated.result if evaluated else None
    watch = judged and judged["summary"].get("watch")
    warnings = []
    if watch and (wrong := alarm(watch)):
        if promotion.rollback and watch["back_to"] is not None:
            reason = f"{wrong} {_take_back(context.project, watch['run'], watch['back_to'])}"
            return {"summary": {"reason": reason}, "warnings": [reason]}
        warnings.append(f"{wrong} {_advice(watch['back_to'])}")
    promote, reason = decide(promotion, result_of(context, "train")["unsafe"], judged)
    if promote and whole_policy(context.project, context.run) is None:
        promote, reason = False, "Not promoted: its policy is damaged."
    warnings += freeze_clone(context, promote)
    with holding_switch(context.project) as promotions:
        if context.run in promotions.ever:  # A kill came after the switch, or a person was quicker.
            reason = reason if promote else "Promoted by hand."
        elif (
            promote
            and promotion.rule == "better"
            and judged["summary"]["against"] != promotions.live
        ):
            reason = "Not promoted: the live policy was switched by hand during the run."
        elif promote:
            switch(context.project, promotions.adding(context.run))
    return {"summary": {"reason": reason}, "warnings": warnings}


def _take_back(project: Path, run: int, back_to: int) -> str:
    with holding_switch(project) as promotions:
        if promotions.live == run:
            earlier = (CLONE,) if back_to == CLONE else promotions.stack[:-1]
            _switch_if_whole(project, Promotions(earlier, promotions.ever))
        elif promotions.live != back_to:  # Otherwise a kill came after the switch.
            return "It was replaced by hand during the run."
    return f"It was rolled back, and {name_of_run(back_to)} is live."


def _advice(back_to: int | None) -> str:
    if back_to is None:
        return "No earlier policy is left to go back to."
    command = f"promote --run {CLONE}" if back_to == CLONE else "rollback"
    return f"Take it back with `backtrail {command}`, or set rollback = true under [promotion]."


def decide(promotion: Promotion, unsafe: list[str], judged: Any) -> tuple[bool, str]:
    """Whether to promote, and why, from the unsafe changes and the evaluate step's result."""
    if unsafe:
        return False, f"Not promoted, because the data changed. {' '.join(unsafe)}"
    if promotion.rule == "always":
        return True, "Promoted, as the rule is 'always'."
    if promotion.rule == "manual":
        return False, "Waiting for `backtrail promote`, as the rule is 'manual'."
    if judged is None:
        return False, "Not promoted: the policy could not be evaluated."
    summary = judged["summary"]
    rival = name_of_run(summary["against"])
    if summary["verdict"] != "better":
        why = " ".join(judged["evaluation"]["reasons"][:1])
        return False, f"Not promoted: against {rival}, the verdict is {summary['verdict']}. {why}"
    bound, margin = summary["lower_bound"], promotion.margin
    if bound is None or bound <= margin:
        return False, (
            f"Not promoted: it looks better than {rival}, but allowing for repeated testing, "
            f"the gain is not surely above the margin of {margin:g}."
        )
    if objection := judged.get("objection"):
        return False, f"Not promoted: {objection}"
    return (
        True,
        f"Promoted: it is better than {rival} by at least {bound:.3g}, allowing for repeated testing.",
    )


def promote_by_hand(project: Path, run: int | None) -> None:
    """Make a run's policy live, or else the latest one."""
    if not started_runs(project):
        raise ProjectError(f"{project} has no runs yet. Start with: backtrail run {project}")
    with holding_switch(project) as promotions:
        trained = [n for n in started_runs(project) if policy_folder(project, n).is_dir()]
        if not trained:
            raise ProjectError(f"No run of {project} has trained a policy yet.")
        chosen = trained[-1] if run is None else run
        if chosen not in trained and not (
            chosen == CLONE and policy_folder(project, CLONE).is_dir()
        ):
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
