"""Comparing trained candidates on users that none of them learned from."""

from collections.abc import Iterable, Mapping
from typing import Any

from backtrail.evaluation.study import Study, one_thread
from backtrail.learners.record import candidate_row, gain_of
from backtrail.logs import Logs
from backtrail.policy import Policy
from backtrail.spec import TrainOptions

_ALPHA = 0.05
_MEMORY = "300MB"


class Ranking:
    def __init__(self, candidates: Mapping[str, Policy], logs: Logs, options: TrainOptions) -> None:
        self._candidates = candidates
        # Only the verdict must be free of what an ancestor saw; here that would thin the evidence.
        unseen = [
            each.replace(trained_on=each.trained_on[:0], fingerprints=each.fingerprints[:0])
            for each in candidates.values()
        ]
        with one_thread():
            self._study = Study.of(
                logs,
                unseen,
                gamma=options.gamma,
                effect_steps=0,
                seed=options.seed,
                memory=options.memory or _MEMORY,
            )
            self._rows = {name: self._row(name) for name in candidates}

    def _row(self, name: str) -> dict[str, Any]:
        policy = self._candidates[name]
        comparison = self._study.compare(policy)
        row = candidate_row(name, policy.training.get("chosen", policy.training["algorithm"]))
        if failed := dict.fromkeys(check.name.replace("_", " ") for check in comparison.problems):
            return row | {"note": f"cannot be judged: {', '.join(failed)}"}
        gain = comparison.difference
        return row | gain_of(gain.value, gain.error, self._study.episodes.sign)

    def best(self, names: Iterable[str]) -> str | None:
        """The highest gain less one standard error, among those that can be judged."""
        judged = [name for name in names if self._rows[name]["score"] is not None]
        return max(judged, key=lambda name: self._rows[name]["score"], default=None)

    def beats(self, name: str, other: str, surely: bool) -> bool:
        """By its estimate, or `surely` by a one-sided 95% bound."""
        with one_thread():
            comparison = self._study.compare(self._candidates[name], self._candidates[other])
            gain = comparison.difference
            return (
                not comparison.problems and (gain.bounds(_ALPHA)[0] if surely else gain.value) > 0
            )

    def table(self, winner: str) -> list[dict[str, Any]]:
        return [row | {"chosen": name == winner} for name, row in self._rows.items()]
