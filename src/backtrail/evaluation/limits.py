"""Budgets, shares and guardrails: how they are written, and whether a policy keeps to them."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.nuisances import SHARE
from backtrail.evaluation.terms import Terms
from backtrail.spec import OptionError

SHARE_TOLERANCE = 0.05
"""A share may pass its limit by this much of that limit."""
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
_FORM = re.compile(
    rf"(?P<name>.*\S)\s*(?P<side><=|>=)\s*(?:(?P<logged>logged)|(?=[+-]?[\d.]))"
    rf"\s*(?P<bound>(?(logged)[+-]|[+-]?)\s*{_NUMBER})?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Limit:
    text: str
    name: str
    """An outcome, `cost`, or `share:LABEL`."""
    sign: int
    """1 for an upper limit, and -1 for a lower one."""
    relative: bool
    """Whether `bound` is added to the logging policy's value."""
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Limit":
        found = _FORM.fullmatch(text.strip())
        if found is None or not (found["logged"] or found["bound"]):
            raise OptionError(
                f"Cannot read the limit {text!r}. Write NAME<=X or NAME>=X, in quotes. NAME is an "
                "outcome, cost or share:LABEL, and X is a number, logged or logged+0.01."
            )
        bound = float(re.sub(r"\s", "", found["bound"] or "0"))
        sign = 1 if found["side"] == "<=" else -1
        limit = cls(text, found["name"], sign, bool(found["logged"]), bound)
        if limit.label is not None and not (-limit.relative <= bound <= 1):
            raise OptionError(f"In the limit {text!r}, a share must lie in 0..1: 30% is 0.3.")
        return limit

    @property
    def label(self) -> str | None:
        return self.name.removeprefix(SHARE) if self.name.startswith(SHARE) else None


@dataclass(frozen=True, eq=False)
class JudgedLimit:
    limit: Limit
    value: Interval
    """Of the limited quantity itself."""
    terms: Terms
    """Of that quantity, less the baseline's if the limit is relative."""
    room: Terms
    """What is left before the limit, with a share's tolerance. Above 0 is inside."""
    holds: bool | None
    """None if the log shows it neither kept nor broken."""

    def to_dict(self) -> dict[str, Any]:
        return {"limit": self.limit.text, "value": self.value.to_dict(), "holds": self.holds}


def judge_limit(limit: Limit, outcome: Comparison, decisions: Comparison | None) -> JudgedLimit:
    """`decisions` counts an episode's decisions, where a share must be divided by that."""
    value, baseline, difference = outcome.value_terms, outcome.baseline_terms, outcome.terms
    interval = outcome.shown()[0]
    if decisions is not None:
        value = _ratio(value, decisions.value_terms)
        baseline = _ratio(baseline, decisions.baseline_terms)
        difference = replace(value, values=value.values - baseline.values)
        interval = value.mean().within(0, 1)
    terms = difference if limit.relative else value
    level = limit.bound + limit.relative * baseline.estimate().value
    allowance = SHARE_TOLERANCE * abs(level) * (limit.label is not None)
    # Without it, a policy that spends exactly its budget would fail by rounding.
    allowance += 1e-5 * float(np.abs(outcome.target.values.reward).mean()) + 1e-300
    room = -terms if limit.sign > 0 else terms
    room = replace(room, values=room.values + limit.sign * limit.bound + allowance)
    spread = outcome.difference if limit.relative else outcome.value
    spread = terms.spread() if decisions is not None else spread
    least, most = sorted(limit.sign * (limit.bound - end) for end in spread.bounds(0.025))
    holds = True if least + allowance >= 0 else False if most + allowance < 0 else None
    if outcome.problems and not outcome.is_exact:
        return JudgedLimit(limit, Interval(interval.estimate), terms, room, None)
    return JudgedLimit(limit, interval, terms, room, holds)


def _ratio(above: Terms, below: Terms) -> Terms:
    """Terms whose mean is the ratio of the means, with its error by the delta method."""
    size = max(below.estimate().value, 1e-9)
    ratio = above.estimate().value / size
    values = ratio + (above.values - ratio * below.values) / size
    return replace(above, values=values, bias=(above.bias[0] / size, above.bias[1] / size))
