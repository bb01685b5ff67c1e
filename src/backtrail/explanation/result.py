"""The result of `explain`."""

from copy import deepcopy
from functools import cached_property
from typing import Any

from backtrail.evaluation import Evaluation, Interval
from backtrail.evaluation.study import one_thread
from backtrail.evaluation.wording import sample_notes
from backtrail.explanation.analysis import Analysis
from backtrail.learners.rules import as_lines
from backtrail.policy import Policy
from backtrail.spec import OptionError
from backtrail.spec.plain import fact_table, plain
from backtrail.storage import AnyPath, Location

_SEEN = (
    "The policy has learned from all of these rows, so they show what it does, but not what it "
    "gains. For that, give it other logs, or train with auto or rules."
)


class Explanation:
    """What a policy does, and for whom it pays. Gains are over the logging policy."""

    def __init__(self, _analysis: Analysis, _evaluation: Evaluation) -> None:
        self._analysis = _analysis
        self.evaluation = _evaluation
        """The verdict on the policy itself."""
        self._result = plain(self._summary())

    def _summary(self) -> dict[str, Any]:
        analysis, judged = self._analysis, self.evaluation.to_dict()
        panels, notes = analysis.segments
        if analysis.is_seen:
            notes = [_SEEN]
        shares = analysis.shares.among()
        return {
            **{key: judged[key] for key in ("policy", "quantity", "verdict", "difference")},
            "actions": [
                {"action": label, "share": shares["policy"][at], "logged": shares["logged"][at]}
                for at, label in enumerate(analysis.shares.labels)
            ],
            **analysis.rules,
            "segments": [
                {"column": panel["feature"], "value": group["label"]}
                | {key: group[key] for key in ("share", "difference")}
                for panel in panels
                for group in panel["groups"]
            ],
            "importance": analysis.importance,
            "notes": [
                *self.evaluation.problems,
                *self._notes_on_rules(),
                *notes,
                *sample_notes(analysis.study.sample),
            ],
        }

    def _notes_on_rules(self) -> list[str]:
        if self._analysis.imitation is None:
            return ["There are no rules, since they cannot choose an action of several parts."]
        if self.evaluation.limits and not self._analysis.imitation.is_exact:
            return [
                "The rules only imitate the policy, so they may break its limits. For rules that "
                "keep them, train with --algorithm rules."
            ]
        return []

    @property
    def rules(self) -> list[dict[str, Any]]:
        """Each has `when`, `action` and `share`. Exactly one applies to any row.

        With an action table, `picks` says which kind of action the policy gives the rule's rows.
        """
        return deepcopy(self._result["rules"])  # type: ignore[no-any-return]

    @property
    def rules_gain(self) -> Interval:
        """What the rules alone gain over the logging policy, with a 95% interval."""
        return Interval(**self._result["rules_gain"])

    @property
    def segments(self) -> list[dict[str, Any]]:
        """Each has `column`, `value`, `share` and the policy's `difference` there."""
        return deepcopy(self._result["segments"])  # type: ignore[no-any-return]

    @property
    def importance(self) -> dict[str, float]:
        """For each feature, how much of the decisions change when it is shuffled.

        A column of the action table is named after the table's key, as in `item.price`.
        """
        return dict(self._result["importance"])

    @cached_property
    def policy(self) -> Policy:
        """The rules, as a policy like any other."""
        if self._analysis.imitation is None:
            raise OptionError("Rules cannot choose an action of several parts.")
        with one_thread():
            return self._analysis.imitation.saved()

    def to_dict(self) -> dict[str, Any]:
        """What `explain --json` prints."""
        return deepcopy(self._result)  # type: ignore[no-any-return]

    def report(self, path: AnyPath, **storage: Any) -> None:
        """Write one self-contained HTML page.

        Args:
            path: The file to write.
            **storage: `storage_options` or `filesystem`, for a path in cloud storage.
        """
        from backtrail.reports import evaluation_page

        details = self._analysis.details([each["limit"] for each in self.evaluation.limits])
        training = {"training": dict(self.evaluation.training)}
        page = evaluation_page(self.evaluation.to_dict() | details | training)
        with Location(path, **storage).uploading() as draft:
            draft.write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        lines = [f"Gain of the rules: {self.rules_gain}", *as_lines(self.rules)]
        return "<Explanation: " + "\n  ".join(lines) + ">"

    def _repr_html_(self) -> str:
        rules = [("rule", line) for line in as_lines(self.rules)]
        return fact_table([*rules, ("gain of the rules", str(self.rules_gain))])
