"""A judgement as the plain values that are printed, stored and reported."""

from typing import Any

import numpy as np

from backtrail.evaluation import advice, wording
from backtrail.evaluation.checks import Check
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.estimators import FITTED, LABELS, MARGINALISED, POOLED, SEQUENTIAL
from backtrail.evaluation.intervals import Estimate, Interval, effective_size
from backtrail.evaluation.judgement import Judgement
from backtrail.evaluation.overlap import effective_rows, step_table
from backtrail.evaluation.sample import Sample
from backtrail.spec import ReadOptions
from backtrail.spec.plain import plain

_PARTS = ("value", "baseline", "difference")
_WHY_POOLED = "Each action is too rare in the log for a precise estimate from its rows alone."


def summarise(judgement: Judgement) -> dict[str, Any]:
    study, comparison, steps = judgement.study, judgement.comparison, judgement.study.steps
    alternatives = judgement.alternatives
    result = {
        "quantity": wording.quantity(study.options, steps.gamma, steps.horizon, steps),
        "outcome": wording.outcome_name(study.options),
        "per": wording.unit(steps),
        "minimise": study.episodes.minimise,
        "verdict": judgement.verdict,
        "reasons": wording.reasons(judgement),
        "policy": comparison.target.policy.name,
        "against": comparison.baseline.policy.name,
        **_parts(*map(judgement.signed, comparison.shown())),
        "comparisons": [
            {
                "name": each.baseline.policy.name,
                "difference": _gain_over(each, judgement).to_dict(),
                "verdict": each.verdict,
            }
            for each in (*alternatives.constants, alternatives.myopic)
            if each is not None
        ],
        "outcomes": {name: _parts(*each.shown()) for name, each in judgement.outcomes.items()},
        "limits": [each.to_dict() for each in judgement.limits],
        "estimators": _estimators(judgement),
        "assumptions": wording.assumptions(judgement),
        "would_settle": advice.would_settle(judgement),
        "diagnostics": _diagnostics(judgement),
    }
    return plain(result)  # type: ignore[no-any-return]


def summarise_nothing(
    names: tuple[str, str], options: ReadOptions, gamma: float, horizon: int | None, sample: Sample
) -> dict[str, Any]:
    """The same keys, where no episode is left to judge by."""
    check = Check("episodes", False, "No episodes are left to judge the policy by.")
    diagnostics: dict[str, Any] = dict.fromkeys(
        ["headline", "modelled_share", "propensities", "mean_weight", "largest_weight"]
    )
    diagnostics |= dict.fromkeys(["episodes", "rows", "units", "effective_sample_size"], 0)
    diagnostics |= {
        "headline_reason": "",
        "gamma": gamma,
        "horizon": horizon,
        "left_out": sample.left_out,
        "staged": 0,
        "smoothed": False,
        "unsupported_share": 0.0,
        "checks": [_described(check, True)],
        "by_step": [],
        "agents": {},
    }
    return {
        "quantity": wording.quantity(options, gamma, horizon, None),
        "outcome": wording.outcome_name(options),
        "per": "episode",
        "minimise": options.minimise,
        "verdict": "unclear",
        "reasons": [check.detail, *wording.sample_notes(sample)],
        "policy": names[0],
        "against": names[1],
        **_parts(Interval(), Interval(), Interval()),
        "comparisons": [],
        "outcomes": {},
        "limits": [],
        "estimators": {},
        "assumptions": [],
        "would_settle": [
            "Evaluate on episodes that were not used in training, such as later logs."
        ],
        "diagnostics": diagnostics,
    }


def _gain_over(alternative: Comparison, judgement: Judgement) -> Interval:
    if alternative.baseline.policy.name == judgement.alternatives.same_as:
        return Interval(0.0, 0.0, 0.0)
    return judgement.signed(alternative.shown()[2])


def _parts(*intervals: Interval) -> dict[str, Any]:
    return {name: interval.to_dict() for name, interval in zip(_PARTS, intervals, strict=True)}


def _estimators(judgement: Judgement) -> dict[str, Any]:
    comparison, found = judgement.plain, {}
    target, models = comparison.target, comparison.models
    notes = ["estimated propensities"] * bool(
        models.behaviour.estimated and models.behaviour.blank.mean() > 0.01
    )
    notes += ["kernel-smoothed weights"] * target.policy.smoothed
    for name, label in LABELS.items():
        if name not in target.all_estimates:
            continue
        if name == MARGINALISED and not models.steps.sequential:
            continue  # With one step, it is the doubly robust estimate.
        blind = name == FITTED and comparison.withheld
        value, base = (
            _plainly(side.all_estimates.get(name), blind).within(*comparison.possible)
            for side in (target, comparison.baseline)
        )
        gain = _plainly(comparison.gain(name), blind)
        if name == comparison.headline.estimator and not comparison.withheld:
            value, _, gain = comparison.shown()
        found[name] = judgement.signed(value).to_dict() | {
            "label": f"{label} ({', '.join(notes)})" if notes and name != FITTED else label,
            "baseline": judgement.signed(base).to_dict(),
            "difference": judgement.signed(gain).to_dict(),
            "reliable": comparison.reliable(name),
        }
    if (pooled := judgement.pooled) is not None:
        parts = _parts(*map(judgement.signed, pooled.shown()))
        label = LABELS[POOLED] + "".join(f" ({note})" for note in notes)
        found[POOLED] = parts.pop("value") | {
            "label": label,
            **parts,
            "reliable": not pooled.problems,
        }
    return found


def _plainly(estimate: Estimate | None, withheld: bool) -> Interval:
    if estimate is None:
        return Interval()
    return Interval(estimate.value) if withheld else estimate.spread().interval()


def _described(check: Check, required: bool) -> dict[str, Any]:
    return {
        "name": check.name,
        "passed": check.passed,
        "detail": check.detail,
        "required": required,
    }


def _diagnostics(judgement: Judgement) -> dict[str, Any]:
    study, comparison = judgement.study, judgement.comparison
    steps, headline, target = study.steps, comparison.headline, comparison.target
    weighted = study.behaviour.propensity is not None and bool(steps.known.any())
    weights, weight = target.policy.plain.weights, steps.row_weight[steps.known]
    ratio = weights.ratio[steps.known]
    tail = abs(float(steps.reach @ (steps.row_weight * target.values.tail))) / len(steps.episodes)
    required = comparison.checks + [comparison.consistency] * weighted
    required += wording.conditions(judgement)
    found = {
        "headline": POOLED if comparison.is_pooled else headline.estimator,
        "headline_reason": _WHY_POOLED if comparison.is_pooled else headline.reason,
        "modelled_share": tail / max(abs(comparison.value.value), tail, 1e-300),
        "uncovered_share": steps.uncovered_share,
        "gamma": steps.gamma,
        "horizon": steps.horizon,
        "effect_steps": study.effect_steps,
        "episodes": len(study.episodes),
        "rows": len(steps),
        "units": steps.units,
        "left_out": study.sample.left_out,
        "staged": study.sample.staged,
        "propensities": "estimated" if study.behaviour.estimated else "logged",
        "propensity_fit": study.behaviour.fit,
        "smoothed": target.policy.smoothed,
        "effective_sample_size": effective_size(weights.final_scaled * steps.weight),
        "effective_decisions": effective_rows(target, headline.weighting),
        "mean_weight": np.average(ratio, weights=weight) if weighted else None,
        "largest_weight": ratio.max() if weighted else None,
        "unsupported_share": target.policy.unlogged,
        "checks": [_described(check, True) for check in required]
        + [_described(check, False) for check in dict.fromkeys(headline.passed_over)],
        "by_step": step_table(target.policy.plain) if weighted else [],
        "agents": _agents(judgement),
    }
    if study.models.descriptions is not None:
        found["actions"] = len(study.models.descriptions.counts)
    if comparison.is_pooled:
        pooled = target.policy.pooled
        found["never_logged_share"] = target.policy.unlogged + (pooled.new if pooled else 0.0)
    return found | ({"hidden_cause": judgement.hidden_cause} if study.behaviour.estimated else {})


def _agents(judgement: Judgement) -> dict[str, Any]:
    """Each agent's own difference, from its episodes' terms."""
    comparison, agent = judgement.comparison, judgement.study.steps.episodes.agent
    if agent is None or comparison.withheld:
        return {}
    if comparison.headline.estimator not in (SEQUENTIAL, MARGINALISED):
        return {}
    return {
        str(label): judgement.signed(comparison.terms.mean(agent == label)).to_dict()
        for label in np.unique(agent)[:50].tolist()
    }
