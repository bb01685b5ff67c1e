"""The result of an evaluation."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from backtrail.evaluation.comparison import Verdict
from backtrail.evaluation.intervals import Interval, Spread
from backtrail.evaluation.study import Study
from backtrail.evaluation.target import TargetPolicy
from backtrail.spec import OptionError
from backtrail.spec.plain import plain
from backtrail.storage import AnyPath, Location


@dataclass(frozen=True, eq=False)
class Subject:
    """What was judged, for a report to ask more of."""

    study: Callable[[], Study]
    """Fits the study again."""
    policy: TargetPolicy
    against: TargetPolicy | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A verdict on a policy, with the estimates, checks and assumptions behind it."""

    _result: dict[str, Any]
    _gain: Spread | None = None
    subject: Subject | None = None
    """None if no episode was left to judge by."""
    training: Mapping[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        return self._result["verdict"]  # type: ignore[no-any-return]

    @property
    def reasons(self) -> list[str]:
        return list(self._result["reasons"])

    @property
    def quantity(self) -> str:
        """What every estimate here is an estimate of."""
        return str(self._result["quantity"])

    @property
    def value(self) -> Interval:
        return Interval(**self._result["value"])

    @property
    def baseline(self) -> Interval:
        return Interval(**self._result["baseline"])

    @property
    def difference(self) -> Interval:
        return Interval(**self._result["difference"])

    @property
    def assumptions(self) -> list[str]:
        """What the verdict rests on, and no check can show."""
        return list(self._result["assumptions"])

    @property
    def comparisons(self) -> list[dict[str, Any]]:
        """The difference from each "always X", and from the myopic policy, with its verdict."""
        return deepcopy(self._result["comparisons"])  # type: ignore[no-any-return]

    @property
    def outcomes(self) -> dict[str, Any]:
        """The value, baseline and difference of each further outcome."""
        return deepcopy(self._result["outcomes"])  # type: ignore[no-any-return]

    @property
    def limits(self) -> list[dict[str, Any]]:
        """For each limit, the value of what it limits, and whether it holds: None if unproven."""
        return deepcopy(self._result["limits"])  # type: ignore[no-any-return]

    @property
    def estimators(self) -> dict[str, Interval]:
        """The policy's value by each estimator that could be computed."""
        return {
            name: Interval(found["estimate"], found["low"], found["high"])
            for name, found in self._result["estimators"].items()
        }

    @property
    def diagnostics(self) -> dict[str, Any]:
        return deepcopy(self._result["diagnostics"])  # type: ignore[no-any-return]

    @property
    def problems(self) -> list[str]:
        """The checks that failed. With any, the verdict is `unclear` however large the gain."""
        found = self._result["diagnostics"]["checks"]
        return [check["detail"] for check in found if check["required"] and not check["passed"]]

    @property
    def safe(self) -> bool:
        return not self.problems

    def lower_bound(self, alpha: float = 0.025) -> float:
        """A gain that the true one falls short of with chance `alpha`; -inf if a check failed."""
        if not 0 < alpha < 1:
            raise OptionError(f"alpha must lie between 0 and 1, not {alpha}.")
        return self._gain.bounds(alpha)[0] if self._gain and self.safe else -math.inf

    def to_dict(self) -> dict[str, Any]:
        """What `evaluate --json` prints."""
        return deepcopy(self._result)

    def details(self) -> dict[str, Any]:
        """`to_dict`, plus how the actions shift, the features that drive them, and the training."""
        return deepcopy(self._result | self._explanation)

    @cached_property
    def _explanation(self) -> dict[str, Any]:
        actions = {"kind": "discrete", "labels": [], "logged": [], "policy": []}
        nothing = {"actions": actions, "segments": [], "drivers": []}
        found: dict[str, Any] = nothing | {"training": dict(self.training)}
        if (subject := self.subject) is not None:
            from backtrail.explanation.analysis import Analysis

            analysis = Analysis(subject.study(), subject.policy, subject.against)
            found |= analysis.details([each["limit"] for each in self.limits])
        return plain(found)  # type: ignore[no-any-return]

    def report(self, path: AnyPath, **storage: Any) -> None:
        """Write one self-contained HTML page. `storage` may be `storage_options` or `filesystem`."""
        from backtrail.reports import evaluation_page

        page = evaluation_page(self.details())
        with Location(path, **storage).uploading() as draft:
            draft.write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return (
            f"<Evaluation: {self.verdict}; value {self.value}, baseline {self.baseline}, "
            f"difference {self.difference}>"
        )

    def _repr_html_(self) -> str:
        from html import escape

        rows = "".join(
            f"<tr><th>{name}</th><td>{escape(str(getattr(self, name)))}</td></tr>"
            for name in ("value", "baseline", "difference")
        )
        reasons = "".join(f"<li>{escape(reason)}</li>" for reason in self.reasons)
        return f"<p>Verdict: <b>{self.verdict}</b></p><table>{rows}</table><ul>{reasons}</ul>"
