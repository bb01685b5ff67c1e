"""What would settle a verdict that is unclear."""

import math

from backtrail.evaluation.checks import FEWEST_USERS
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.intervals import figure
from backtrail.evaluation.judgement import Judgement
from backtrail.evaluation.lags import ALL_LAGS
from backtrail.evaluation.wording import unit

_POWER = 1.96 + 0.84
"""Standard errors that a gain must span to be found four times in five."""


def would_settle(judgement: Judgement) -> list[str]:
    comparison = judgement.comparison
    if judgement.verdict != "unclear":
        return []
    # Until the audit's findings are fixed, other faults may be only their symptoms.
    if found := [each for each in comparison.findings if each.undermines]:
        fixes = " or ".join(dict.fromkeys(each.fix for each in found if each.fix))
        return [
            "Find out what is true of this log, and mend it as the first reason says. A flag"
            + (f" such as {fixes}" if fixes else "")
            + " helps only if what it states is true."
        ]
    if comparison.problems:
        return _remedies(comparison)
    if judgement.reversal is not None:
        return ["Train and judge on the latest rows alone, which say most about what comes next."]
    if comparison.verdict == "better":
        return [
            f"Train with --limit '{each.limit.text}', which aims inside it"
            + ("." if each.holds is False else ", or judge on a larger log.")
            for each in judgement.limits
            if not each.holds
        ]
    advice = [_more_episodes(comparison)]
    features = comparison.models.steps.episodes.spec.features
    if comparison.headline.lags == ALL_LAGS and all(each.kind != "image" for each in features):
        advice.append(
            "If no action has an effect after K steps, beyond what the features show, say so with "
            "--effect-steps K. That narrows the interval."
        )
    return advice


def _remedies(comparison: Comparison) -> list[str]:
    steps, failed = comparison.models.steps, {check.name for check in comparison.problems}
    estimated, found = comparison.models.behaviour.estimated, []
    if "episodes" in failed:
        found.append(f"Log at least {FEWEST_USERS - steps.units} more users.")
    if failed & {"exploration", "support", "overlap", "weights", "state_ratio", "neighbours"}:
        found.append(_more_exploration(comparison))
    if "exploration" in failed and estimated and comparison.models.discrete:
        found.append(
            "If the actions were in fact drawn at random, give their chances: --propensity uniform, "
            "or a=0.2,b=0.8."
        )
    if "weights" in failed and not estimated:
        found.append("Check that the propensity column holds the chance of the action taken.")
    if failed & {"markov", "agreement", "effect_steps"}:
        found.append("Add features that sum up the past, such as counts of recent actions.")
    if "markov" in failed:
        found.append("If such effects end within K steps, say so with --effect-steps K.")
    if failed & {"running_weights", "state_ratio"}:
        found.append(
            "Judge fewer steps with --horizon, or run the policy itself on a small share of users."
        )
    if "endings" in failed:
        found.append("Log for longer than --idle, shorten it, or judge one step: --horizon 1.")
    if "tail" in failed:
        horizon = max(steps.covered_steps, 1)
        found.append(f"Log longer episodes, or judge only what is covered: --horizon {horizon}.")
    if "sampling" in failed:
        found.append("Sample whole episodes, or judge the mean per decision: --gamma 0.")
    more = 3 * len(steps.episodes)
    return found or [f"About {_roughly(more)} more {_counted(comparison)} would halve the errors."]


def _counted(comparison: Comparison) -> str:
    """What a longer log has more of."""
    return "decisions" if unit(comparison.models.steps) == "decision" else "episodes"


def _more_episodes(comparison: Comparison) -> str:
    steps, gain, noun = comparison.models.steps, comparison.difference, _counted(comparison)
    low, high = gain.bounds(0.025)
    detectable = _POWER * (high - low) / (2 * 1.96)
    if detectable <= 1e-6 * comparison.value.error:
        return "The two act alike on these rows, so no amount of data would tell them apart."
    if abs(gain.value) < detectable / 6:
        return (
            f"Any difference is probably under {figure(detectable, detectable)} per {unit(steps)}. "
            f"About {_roughly(3 * len(steps.episodes))} more {noun} would reveal one of half that size."
        )
    more = len(steps.episodes) * max((detectable / gain.value) ** 2 - 1, 0.5)
    return f"If the difference is as estimated, about {_roughly(more)} more {noun} would show it."


def _more_exploration(comparison: Comparison) -> str:
    episodes = comparison.models.steps.episodes
    if not comparison.models.discrete:
        return (
            "Log with noise on the actions (such as --explore 0.2) and record its density, so "
            "that logged actions surround the policy's."
        )
    if comparison.is_pooled:
        return (
            "Serve the policy's own actions on a small share of decisions, with --explore, and "
            "judge it on that log. Or judge it with a table of only the actions that were logged."
        )
    if comparison.models.descriptions is not None and episodes.action_table is None:
        return (
            f"With {episodes.spec.actions.size:,} actions, each is rare. Describe them with "
            "--action-table, so that similar actions can be pooled."
        )
    # A share e of uniform choice among k actions makes at least e / k of the rows speak for any policy.
    share = 0.1
    needed = 300 * max(episodes.spec.actions.size, 2) / share
    return (
        f"Where it is safe, let the logging policy choose at random in {share:.0%} of decisions "
        f"(--explore {share}), and record the propensities. About {_roughly(needed)} "
        f"{_counted(comparison)} would then hold 300 that agree with any policy. Or judge a policy "
        "that keeps to the actions which were tried."
    )


def _roughly(count: float) -> str:
    return f"{round(math.ceil(count), 1 - int(math.log10(max(count, 10)))):,}"
