"""The result of an evaluation."""

import math
import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from backtrail.evaluation.intervals import Interval, Spread
from backtrail.evaluation.verdict import Verdict
from backtrail.spec import OptionError
from backtrail.spec.plain import plain


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A verdict on a policy, with the estimates, checks and assumptions behind it."""

    _result: dict[str, Any]
    _gain: Spread | None = None
    _explain: Callable[[], dict[str, Any]] | None = None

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
        nothing = {"actions": actions, "segments": [], "drivers": [], "training": {}}
        return nothing | (plain(self._explain()) if self._explain else {})

    def report(self, path: str | os.PathLike[str], **storage: Any) -> None:
        """Write one self-contained HTML page. `storage` may be `storage_options` or `filesystem`."""
        from backtrail.reports import evaluation_page
        from backtrail.storage import uploading

        page = evaluation_page(self.details())
        with uploading(path, **storage) as draft:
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


def with_notes(evaluation: Evaluation, notes: list[str]) -> Evaluation:
    """The same evaluation, with these ahead of its reasons."""
    return replace(
        evaluation, _result=evaluation.to_dict() | {"reasons": notes + evaluation.reasons}
    )
