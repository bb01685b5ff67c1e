"""A comparison in plain words: the quantity, reasons, assumptions and what would settle it."""

import math

from backtrail.evaluation.checks import FEWEST_USERS, MOST_UNCOVERED
from backtrail.evaluation.estimators import MARGINALISED
from backtrail.evaluation.intervals import figure
from backtrail.evaluation.verdict import Comparison

_POWER = 1.96 + 0.84
"""Standard errors that a gain must span to be found four times in five."""


def quantity(gamma: float, horizon: int | None, sequential: bool, cut: bool) -> str:
    text = "Expected discounted return per episode from the logs' start states"
    text += f", at gamma {gamma:g}"
    if horizon is not None:
        text += f", over at most {horizon:,} step{'s' * (horizon != 1)}"
    elif not sequential:
        text += " (each episode is one decision, so this is the mean reward)"
    return text + (", with a fitted value where an episode is cut off." if cut else ".")


def left_out_notes(left_out: dict[str, int], used: int) -> list[str]:
    notes = []
    if count := left_out["trained_on"]:
        notes.append(f"{count:,} episodes were left out, since a policy was trained on them.")
    if count := left_out["not_starts"]:
        notes.append(f"{count:,} episodes were left out, since they began before these logs.")
    if count := left_out["not_sampled"]:
        notes.append(
            f"To fit in memory, a random sample of {used:,} of the {used + count:,} episodes was used."
        )
    return notes


def reasons(comparison: Comparison) -> list[str]:
    study, against = comparison.study, comparison.baseline.name
    gain = comparison.difference.interval()
    found = [check.detail for check in comparison.problems]
    if not found:
        where = {"better": "lies above", "worse": "lies below", "unclear": "includes"}
        found.append(
            f"The difference from {against} is {gain}. Its 95% interval "
            f"{where[comparison.verdict]} zero, and the evidence is sound."
        )
        if (share := study.steps.uncovered_share) > MOST_UNCOVERED:
            found.append(
                f"Its size is partly extrapolated: {share:.0%} of an episode's discounted steps lie "
                "past those that the log covers. If the episodes are over, give --ends terminated or "
                f"--idle; --horizon {max(study.steps.covered_steps, 1)} judges only logged steps."
            )
        if comparison.difference.rival is not None:
            found.append(
                "Earlier actions may have effects that the features do not show. The interval "
                "was widened to allow for them."
            )
    if (silence := study.steps.silence) is not None and silence.gone:
        found.append(
            f"{silence.gone:,} open episodes count as ended, since their users have been silent "
            "for longer than 99% of those who came back."
        )
    if study.behaviour.estimated and study.behaviour.propensity is not None:
        found.append(
            "No propensities were logged, so weighted estimates use estimated propensities. They "
            "hold only if the features include all that the logging policy saw."
        )
    if any(side.smoothed for side in comparison.judged):
        found.append(
            "The actions are continuous, so the estimates rest on fitted Q and kernel-smoothed weights."
        )
    agent = study.steps.episodes.agent
    if agent is not None and (agent != agent[0]).any():
        found.append(
            "Each agent's policy is judged with the other agents held as logged. Changing all of "
            "them at once may turn out otherwise."
        )
    return found


def assumptions(comparison: Comparison) -> list[str]:
    study = comparison.study
    found = [
        "Users and their responses will stay as they were while the log was written.",
        "One user's treatment does not affect another's outcome.",
        "The reward is what matters, and all of it was logged.",
        "Nothing outside the logged features drove both the action and the outcome."
        if study.behaviour.estimated
        else "The logged propensities are the true chances with which actions were taken.",
    ]
    if comparison.headline.estimator == MARGINALISED:
        found.append(
            "No lasting effect of an action hides from the features, too faint for the checks."
        )
    if study.steps.cut:
        found.append(
            "Episodes were cut off for reasons unrelated to their outcomes, and go on after the "
            "cut as other logged episodes do in the same state."
        )
    return found


def would_settle(comparison: Comparison) -> list[str]:
    if comparison.verdict != "unclear":
        return []
    steps, failed = comparison.study.steps, {check.name for check in comparison.problems}
    episodes, found = len(steps.episodes), []
    if not failed:
        return [_more_episodes(comparison)]
    if "episodes" in failed:
        found.append(f"Log at least {FEWEST_USERS - steps.units} more episodes, of other users.")
    if failed & {"exploration", "support", "overlap", "weights", "state_ratio"}:
        found.append(_more_exploration(comparison))
    if "weights" in failed:
        found.append("Check that the propensity column holds the chance of the action taken.")
    if failed & {"markov", "agreement"}:
        found.append("Add features that sum up the past, such as counts of recent actions.")
    if failed & {"running_weights", "state_ratio"}:
        found.append(
            "Judge fewer steps with --horizon, or run the policy itself on a small share of users."
        )
    if "endings" in failed:
        found.append("Log for longer than --idle, shorten it, or judge one step: --horizon 1.")
    if "tail" in failed:
        horizon = max(steps.covered_steps, 1)
        found.append(f"Log longer episodes, or judge only what is covered: --horizon {horizon}.")
    return found or [f"Log more episodes: about {3 * episodes:,} more would halve the errors."]


def _more_episodes(comparison: Comparison) -> str:
    gain, episodes = comparison.difference, len(comparison.study.steps.episodes)
    low, high = gain.bounds(0.025)
    detectable = _POWER * (high - low) / (2 * 1.96)
    if abs(gain.value) < detectable / 6:
        return (
            f"Any difference is probably under {figure(detectable, detectable)} per episode. About "
            f"{_roughly(3 * episodes)} more episodes would reveal one of half that size."
        )
    more = episodes * max((detectable / gain.value) ** 2 - 1, 0.5)
    return (
        f"If the difference is as estimated, about {_roughly(more)} more episodes would settle it."
    )


def _more_exploration(comparison: Comparison) -> str:
    episodes = comparison.study.steps.episodes
    if not comparison.study.discrete:
        return (
            "Log with noise on the actions (such as --explore 0.2) and record its density, so "
            "that logged actions surround the policy's."
        )
    # A share e of uniform choice among k actions makes at least e / k of the rows speak for any policy.
    share = 0.1
    needed = 300 * max(episodes.spec.actions.size, 2) / share
    return (
        f"Let the logging policy choose at random among all actions in {share:.0%} of decisions "
        f"(--explore {share}) and record the propensities. About {_roughly(needed)} such episodes "
        "would speak for any policy as 300 of its own do."
    )


def _roughly(count: float) -> str:
    return f"{round(math.ceil(count), 1 - int(math.log10(max(count, 10)))):,}"
