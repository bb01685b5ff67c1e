"""A judgement in plain words: the quantity, the reasons and the assumptions."""

from backtrail.evaluation.checks import MOST_UNCOVERED, Check
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.estimators import MARGINALISED
from backtrail.evaluation.judgement import Judgement
from backtrail.evaluation.lags import ALL_LAGS
from backtrail.evaluation.limits import JudgedLimit
from backtrail.evaluation.pooled_wording import pooling_assumptions, pooling_notes
from backtrail.evaluation.sample import Sample
from backtrail.evaluation.sensitivity import MOST
from backtrail.evaluation.steps import Steps
from backtrail.spec import ReadOptions


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def outcome_name(options: ReadOptions) -> str:
    name = options.reward or "reward"
    if options.cost or options.action_cost:
        return f"{name} {'plus' if options.minimise else 'less'} cost"
    return name


def unit(steps: Steps) -> str:
    """What each value is a mean over."""
    if steps.sequential:
        return "episode"
    return "decision" if steps.known.all() else "first decision"


def quantity(options: ReadOptions, gamma: float, horizon: int | None, steps: Steps | None) -> str:
    name = outcome_name(options)
    if steps is not None and not steps.sequential:
        text = f"Mean {name} per {unit(steps)}"
        if steps.per_decision:
            text += ", over all rows, with errors by user"
    else:
        text = f"Total {name} per episode"
        if gamma < 1:
            text += f", discounted at gamma {gamma:g}"
        if horizon is not None:
            text += f", over at most {counted(horizon, 'step')}"
        if steps is not None and steps.cut:
            text += ", with a fitted value where an episode is cut off"
    return text + (". Less is better." if options.minimise else ".")


def sample_notes(sample: Sample) -> list[str]:
    notes, used = [], 0 if sample.episodes is None else len(sample.episodes)
    noun = "row" if sample.episodes is not None and sample.episodes.rows == used else "episode"
    trained_on = sample.left_out["trained_on"]
    if sample.staged:
        notes.append(
            f"The policy was trained on these logs, so {counted(sample.staged, noun)} were each "
            "judged by a copy of it (a stage) that was trained without them."
            + (f" Another {trained_on:,} served only for training." if trained_on else "")
        )
    elif trained_on:
        notes.append(f"Left out: {counted(trained_on, noun)} that a policy was trained on.")
    if sample.unchecked:
        notes.append(
            "It could not be checked whether a policy was trained on these rows, since too many "
            "rows have the same features. They count as new."
        )
    if count := sample.left_out["not_starts"]:
        notes.append(f"Left out: {counted(count, 'episode')} that began before these logs.")
    if count := sample.left_out["not_sampled"]:
        notes.append(
            f"To fit in memory, a random sample of {used:,} of the {used + count:,} {noun}s was used."
        )
    return notes


def reasons(judgement: Judgement) -> list[str]:
    """The first is the cause of the verdict."""
    study, comparison = judgement.study, judgement.comparison
    objections = [check.detail for check in conditions(judgement) if not check.passed]
    found = [check.detail for check in comparison.problems]
    if found:
        found += objections
    else:
        gain = [_gain_sentence(judgement)]
        found = objections + gain if comparison.verdict == "better" else gain + objections
        found += pooling_notes(judgement) + _alternative_sentences(judgement)
        found += _interval_notes(comparison)
    found += [finding.message for finding in study.findings if not finding.undermines]
    found += _propensity_notes(judgement)
    if (silence := study.steps.silence) is not None and silence.gone:
        found.append(
            f"{silence.gone:,} open episodes count as ended, since their users have been silent "
            "for longer than 99% of those who came back."
        )
    agent = study.episodes.agent
    if agent is not None and (agent != agent[0]).any():
        found.append(
            "Each agent's policy is judged with the other agents held as logged. Changing all of "
            "them at once may turn out otherwise."
        )
    return found + sample_notes(study.sample)


def conditions(judgement: Judgement) -> list[Check]:
    """What a `better` needs beside a sound estimate."""
    found = [Check("limit", bool(each.holds), limit_sentence(each)) for each in judgement.limits]
    if judgement.reversal is not None:
        share, gain = judgement.reversal
        detail = (
            f"The gain did not last: in the latest {share:.0%} of the log, by "
            f"{judgement.study.options.time or 'time'!r}, the difference is {judgement.signed(gain)}."
        )
        found.append(Check("reversal", False, detail))
    return found


def limit_sentence(judged: JudgedLimit) -> str:
    state = {True: "holds", False: "is broken", None: "is unproven"}[judged.holds]
    text = f"The limit {judged.limit.text} {state}: {judged.limit.name} would be {judged.value}"
    if judged.limit.relative and judged.value.low is not None:
        text += f", a change of {judged.terms.mean()}"
    return text + "."


def _gain_sentence(judgement: Judgement) -> str:
    study, comparison = judgement.study, judgement.comparison
    gain = judgement.signed(comparison.shown()[2])
    where = "includes"
    if comparison.verdict != "unclear":
        where = "lies above" if (gain.estimate or 0) > 0 else "lies below"
    return (
        f"The difference from {comparison.baseline.policy.name} is {gain} in "
        f"{outcome_name(study.options)} per {unit(study.steps)}. Its 95% interval {where} zero"
        + (", and less is better." if study.episodes.minimise else ".")
    )


def _alternative_sentences(judgement: Judgement) -> list[str]:
    alternatives, found = judgement.alternatives, []
    name = judgement.comparison.target.policy.name

    def against(comparison: Comparison) -> str:
        gain = judgement.signed(comparison.shown()[2])
        return f"the difference from {comparison.baseline.policy.name} is {gain}"

    if alternatives.same_as not in (None, name):
        found.append(f"It does not personalise: on these rows it is {alternatives.same_as}.")
    # The closest rival is the one that the policy is least sure to beat.
    judged = [each for each in alternatives.constants if not each.problems]
    closest = min(judged, key=lambda each: each.difference.bounds(0.025)[0], default=None)
    beaten_by = [each for each in judged if each.verdict == "worse"]
    if beaten_by:
        best = min(beaten_by, key=lambda each: each.difference.value)
        apart = ", limits aside" if judgement.limits else ""
        found.append(f"One action for everyone does better{apart}: {against(best)}.")
    elif closest is not None and alternatives.same_as is None:
        if (descriptions := judgement.study.models.descriptions) is not None:
            third = "" if descriptions.table is None else ", the best by its features"
            found.append(
                f"It was compared with only a few of the {len(descriptions.counts):,} single actions "
                f"(its own favourite{third} and the log's commonest); {against(closest)}."
            )
        elif all(each.verdict == "better" for each in alternatives.constants):
            found.append(
                f"Personalising pays: it beats each single action compared; {against(closest)}."
            )
        elif closest.verdict == "better":
            found.append(
                "Personalising is not shown to pay: it beats the single actions that the log can "
                "judge, but the log cannot judge them all."
            )
        else:
            found.append(f"Personalising is not shown to pay: {against(closest)}.")
    # Of a fixed action that is no better than the log, praise for planning would only confuse.
    myopic, is_idle = alternatives.myopic, alternatives.same_as and judgement.verdict != "better"
    if myopic is not None and not myopic.problems and not is_idle:
        lead = {
            "better": "Planning ahead pays",
            "unclear": "Planning ahead is not shown to pay",
            "worse": "It does worse than not planning ahead",
        }[myopic.verdict]
        gain = judgement.signed(myopic.shown()[2])
        found.append(
            f"{lead}: the difference from the myopic policy, which takes the best immediate reward, "
            f"is {gain}."
        )
    return found


def _interval_notes(comparison: Comparison) -> list[str]:
    steps, headline, found = comparison.models.steps, comparison.headline, []
    if (share := steps.uncovered_share) > MOST_UNCOVERED:
        found.append(
            f"Its size is partly extrapolated: {share:.0%} of an episode's discounted steps lie "
            "past those that the log covers. If the episodes are over, give --ends terminated or "
            f"--idle; --horizon {max(steps.covered_steps, 1)} judges only logged steps."
        )
    if headline.lags == ALL_LAGS:
        found.append(
            "The interval is widened to cover lasting effects of actions that the features may not show."
        )
    elif (
        headline.lags is None
        and comparison.difference.rival
        and not comparison.contrast.is_disputed
    ):
        found.append(
            "Earlier actions may have effects that the features do not show. The interval "
            "was widened to allow for them."
        )
    if any(side.policy.smoothed for side in comparison.judged):
        found.append(
            "The actions are continuous, so the estimates rest on fitted Q and kernel-smoothed "
            "weights. The interval includes what less smoothing would change."
        )
    return found


def _propensity_notes(judgement: Judgement) -> list[str]:
    behaviour = judgement.study.behaviour
    if not behaviour.estimated or behaviour.propensity is None:
        return []
    if behaviour.blank.all():
        text = (
            "No propensities were logged, so this uses estimated propensities. They hold only if "
            "the log has everything that the choice of action went by."
        )
    else:
        count = int(behaviour.blank.sum())
        text = (
            f"The propensity is empty in {counted(count, 'row')} of {len(behaviour.blank):,}. Only "
            "there does this use estimated propensities."
        )
    if 1 < (odds := judgement.hidden_cause or 1) < 1.05:
        text += " Even a very weak cause that is not in the log could undo the verdict."
    elif 1 < odds < MOST:
        text += (
            f" A cause that is not in the log could undo the verdict if it multiplied the odds of "
            f"an action by {odds:.2f}."
        )
    return [text]


def assumptions(judgement: Judgement) -> list[str]:
    study, comparison = judgement.study, judgement.comparison
    steps, episodes, behaviour = study.steps, study.episodes, study.behaviour
    found = [
        "Users and their responses will stay as they were while the log was written.",
        "One user's treatment does not affect another's outcome.",
        "Every feature was known before its decision.",
    ]
    if episodes.action_table is not None:
        found.append("No column of the action table was worked out from this log's outcomes.")
    if not behaviour.estimated or (not behaviour.blank.all() and behaviour.propensity is not None):
        found.append("The propensities given are the true chances with which actions were taken.")
    if behaviour.estimated:
        found.append(
            "Where propensities are estimated, no hidden cause outside the log drove both the "
            "action and the outcome."
        )
    found += pooling_assumptions(comparison)
    if steps.units == episodes.rows:
        found.append("Each row is another user, independent of the rest.")
    if not steps.sequential:
        found.append(
            "Only each decision's own outcome counts. What it does to later ones is left out."
        )
    if comparison.headline.estimator == MARGINALISED:
        found.append(_lasting_effects(comparison.headline.lags))
    if steps.cut:
        found.append(
            "Episodes were cut off for reasons unrelated to their outcomes, and go on after the "
            "cut as other logged episodes do in the same state."
        )
    if episodes.weight is not None:
        found.append("The weights undo the way in which the log was sampled.")
    if episodes.observed is not None and not episodes.observed.all():
        found.append(
            "Whether a reward is unknown depends on the features and the action, and not on its size."
        )
    if any(side.policy.smoothed for side in comparison.judged):
        found.append("The outcome has no jump or spike that is too narrow for the log to show.")
    if study.sample.staged:
        found.append(
            "The saved policy, refitted on all users, is no worse than the stages that were judged."
        )
    return found


def _lasting_effects(lags: int | None) -> str:
    if lags is None:
        return (
            "An action has no lasting effect beyond what the features show. A test found none, "
            "which does not rule out a faint one; --effect-steps K allows for those of K steps."
        )
    if lags == ALL_LAGS:
        return "Lasting effects that the features do not show add up, rather than compound."
    return (
        f"As --effect-steps says, no action has an effect after {counted(lags, 'step')}, beyond "
        "what the features show."
    )
