"""A comparison as the plain values that are printed, stored and reported."""

from dataclasses import replace
from typing import Any

import numpy as np

from backtrail.evaluation import wording
from backtrail.evaluation.checks import Check
from backtrail.evaluation.estimators import FITTED, LABELS, MARGINALISED, SEQUENTIAL
from backtrail.evaluation.intervals import Estimate, Interval, Spread, effective_size
from backtrail.evaluation.overlap import effective_rows, step_table
from backtrail.evaluation.verdict import Comparison
from backtrail.spec.plain import plain


def summarise(comparison: Comparison, left_out: dict[str, int]) -> dict[str, Any]:
    steps, withheld = comparison.study.steps, comparison.withheld
    # The logger's own returns need no overlap, so their interval stands unless a tail is in doubt.
    tail_in_doubt = (steps.uncovered_share > 0.1 or steps.silence is not None) and withheld
    base_withheld = tail_in_doubt if comparison.baseline.is_logger else withheld
    notes = wording.left_out_notes(left_out, len(steps.episodes))
    value, base, gain = comparison.value, comparison.base, comparison.difference
    if withheld:  # A guess must at least be possible.
        low, high = steps.value_range
        value, base = (replace(s, value=min(max(s.value, low), high)) for s in (value, base))
        gain = replace(gain, value=value.value - base.value)
    result = {
        "quantity": wording.quantity(steps.gamma, steps.horizon, steps.sequential, steps.cut),
        "verdict": comparison.verdict,
        "reasons": wording.reasons(comparison) + notes,
        "policy": comparison.side.name,
        "against": comparison.baseline.name,
        "value": shown(value, withheld),
        "baseline": shown(base, base_withheld),
        "difference": shown(gain, withheld),
        "estimators": _estimators(comparison),
        "assumptions": wording.assumptions(comparison),
        "would_settle": wording.would_settle(comparison),
        "diagnostics": _diagnostics(comparison) | {"left_out": left_out},
    }
    return plain(result)  # type: ignore[no-any-return]


def summarise_nothing(
    names: tuple[str, str], gamma: float, horizon: int | None, left_out: dict[str, int]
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
        "left_out": left_out,
        "smoothed": False,
        "unsupported_share": 0.0,
        "checks": [_described(check, True)],
        "by_step": [],
        "agents": {},
    }
    return {
        "quantity": wording.quantity(gamma, horizon, True, False),
        "verdict": "unclear",
        "reasons": [check.detail, *wording.left_out_notes(left_out, 0)],
        "policy": names[0],
        "against": names[1],
        **{name: Interval().to_dict() for name in ("value", "baseline", "difference")},
        "estimators": {},
        "assumptions": [],
        "would_settle": [
            "Evaluate on episodes that were not used in training, such as later logs."
        ],
        "diagnostics": diagnostics,
    }


def shown(spread: Spread, withheld: bool) -> dict[str, float | None]:
    return (Interval(spread.value) if withheld else spread.interval()).to_dict()


def _estimators(comparison: Comparison) -> dict[str, Any]:
    study, found = comparison.study, {}
    notes = ["estimated propensities"] * study.behaviour.estimated
    notes += ["kernel-smoothed weights"] * comparison.side.smoothed
    for name, label in LABELS.items():
        if name not in comparison.side.estimates:
            continue
        if name == MARGINALISED and not study.steps.sequential:
            continue  # With one step, it is the doubly robust estimate.
        spreads = (comparison.side.estimates[name], comparison.baseline.estimates.get(name))
        blind = name == FITTED and comparison.withheld
        value, base, gain = (_plainly(e, blind) for e in (*spreads, comparison.gain(name)))
        if name == comparison.headline.estimator and not comparison.withheld:
            value, gain = shown(comparison.value, False), shown(comparison.difference, False)
        found[name] = value | {
            "label": f"{label} ({', '.join(notes)})" if notes and name != FITTED else label,
            "baseline": base,
            "difference": gain,
            "reliable": comparison.reliable(name),
        }
    return found


def _plainly(estimate: Estimate | None, withheld: bool) -> dict[str, float | None]:
    return Interval().to_dict() if estimate is None else shown(estimate.spread(), withheld)


def _described(check: Check, required: bool) -> dict[str, Any]:
    return {
        "name": check.name,
        "passed": check.passed,
        "detail": check.detail,
        "required": required,
    }


def _diagnostics(comparison: Comparison) -> dict[str, Any]:
    study, side = comparison.study, comparison.side
    steps, headline = study.steps, comparison.headline
    weighted = study.behaviour.propensity is not None and bool(steps.known.any())
    ratio = side.weights.ratio[steps.known]
    tail = abs(float(steps.reach @ side.values.tail)) / len(steps.episodes)
    return {
        "headline": headline.estimator,
        "headline_reason": headline.reason,
        "modelled_share": tail / max(abs(comparison.value.value), tail, 1e-300),
        "uncovered_share": steps.uncovered_share,
        "gamma": steps.gamma,
        "horizon": steps.horizon,
        "episodes": len(steps.episodes),
        "rows": len(steps),
        "units": steps.units,
        "propensities": "estimated" if study.behaviour.estimated else "logged",
        "propensity_fit": study.behaviour.fit,
        "smoothed": side.smoothed,
        "effective_sample_size": effective_size(side.weights.final_scaled),
        "effective_decisions": effective_rows(side, comparison.weighting),
        "mean_weight": ratio.mean() if weighted else None,
        "largest_weight": ratio.max() if weighted else None,
        "unsupported_share": side.unlogged,
        "checks": [_described(check, True) for check in comparison.checks]
        + [_described(check, False) for check in dict.fromkeys(headline.passed_over)],
        "by_step": step_table(side) if weighted else [],
        "agents": _agents(comparison),
    }


def _agents(comparison: Comparison) -> dict[str, Any]:
    """Each agent's own difference, from its episodes' terms."""
    study, name = comparison.study, comparison.headline.estimator
    steps, agent = study.steps, study.steps.episodes.agent
    if agent is None or name not in (SEQUENTIAL, MARGINALISED) or comparison.withheld:
        return {}
    ours, theirs = (
        side.values.start + steps.by_episode(side.row_weights(name) * side.values.residual)
        for side in (comparison.side, comparison.baseline)
    )
    found = {}
    for label in np.unique(agent)[:50].tolist():
        own, gains = agent == label, ours - theirs
        mean = gains[own].mean()
        estimate = study.resampler.mean(mean + own * (gains - mean) / own.mean())
        found[str(label)] = estimate.spread().interval().to_dict()
    return found
