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
    """A verdict on a policy, with the estimates, checks and assumptions behind it.

    `backtrail.evaluate` returns it.

    Example:
        ```python
        import backtrail as bt

        logs = bt.read("decisions.csv", episode="user", time="sent_at", action="offer", reward="spend")
        found = bt.evaluate("uniform", logs, gamma=0)
        print(found.verdict, found.difference)
        print(found.reasons[0])
        ```
    """

    _result: dict[str, Any]
    _gain: Spread | None = None
    subject: Subject | None = None
    """None if no episode was left to judge by."""
    training: Mapping[str, Any] = field(default_factory=dict)
    """The policy's record of how it was trained."""

    @property
    def verdict(self) -> Verdict:
        """`better` or `worse` if the 95% interval of the difference excludes zero and every check
        passed, and otherwise `unclear`.
        """
        return self._result["verdict"]  # type: ignore[no-any-return]

    @property
    def reasons(self) -> list[str]:
        """Why, in plain sentences. The first is the cause of the verdict."""
        return list(self._result["reasons"])

    @property
    def quantity(self) -> str:
        """What every estimate here is an estimate of."""
        return str(self._result["quantity"])

    @property
    def value(self) -> Interval:
        """What the policy would have earned, in the units that `quantity` names."""
        return Interval(**self._result["value"])

    @property
    def baseline(self) -> Interval:
        """The same for the logging policy, or for the one given as `against`."""
        return Interval(**self._result["baseline"])

    @property
    def difference(self) -> Interval:
        """The value less the baseline. With `minimise`, a gain is below zero."""
        return Interval(**self._result["difference"])

    @property
    def assumptions(self) -> list[str]:
        """What the verdict rests on, and no check can show."""
        return list(self._result["assumptions"])

    @property
    def comparisons(self) -> list[dict[str, Any]]:
        """The difference from `always:LABEL` for each action (or a few of many), and from
        the myopic policy, each with its verdict.
        """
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
        """Which estimator leads, the rows used and left out, sample sizes, and every check."""
        return deepcopy(self._result["diagnostics"])  # type: ignore[no-any-return]

    @property
    def problems(self) -> list[str]:
        """The checks that failed. With any, the verdict is `unclear` however large the gain."""
        found = self._result["diagnostics"]["checks"]
        return [check["detail"] for check in found if check["required"] and not check["passed"]]

    @property
    def safe(self) -> bool:
        """Whether every check passed, so that the interval can be trusted."""
        return not self.problems

    def lower_bound(self, alpha: float = 0.025) -> float:
        """A one-sided confidence bound on the improvement, or minus infinity if a check failed.

        More is better here, even with `minimise`.

        Args:
            alpha: The chance that the true improvement is smaller.
        """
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
        """Write one self-contained HTML page, to show to others.

        Args:
            path: The file to write, here or in cloud storage.
            **storage: `storage_options` or `filesystem`, for a path in cloud storage.
        """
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
