"""The gain by segment: the verdict's own terms, averaged over parts of the users."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from backtrail.episodes import Column
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.study import Study
from backtrail.evaluation.terms import Terms
from backtrail.explanation.choices import Shares
from backtrail.explanation.grouping import Grouping, segment_columns
from backtrail.spec import OptionError, suggest

_MOST_UNSEARCHED, _FOUND, _SEARCHED = 8, 4, 200
_SEARCH_SHARE = 1 / 3
_LEVELS, _ASKED_LEVELS = 8, 30
_FEWEST_USERS = 30
_SEARCH_NOTE = (
    "The columns of these segments were chosen on a third of the users, and the gains were measured "
    "on the others."
)
_REFIT_NOTE = (
    "In some segments the policy acts otherwise than its stages do. Their estimates are moved to "
    "the policy itself, and their intervals cover both. Fresh logs would narrow them."
)


@dataclass(frozen=True, eq=False)
class Segments:
    """Over several steps, an episode belongs to the segment of its first row."""

    study: Study
    comparison: Comparison
    own: Comparison
    """Of the policy itself, where stages stand in for it in `comparison`. It is optimistic."""
    shares: Shares
    described: Column
    """The rows that `shares` has."""
    is_seen: bool
    notes: dict[str, None] = field(default_factory=dict)
    """On the segments that have been worked out, in order."""

    def asked(self, names: Sequence[str]) -> list[dict[str, Any]]:
        columns, panels = segment_columns(self.study.episodes, self.study.options), []
        for name in dict.fromkeys(names):
            if name not in columns:
                raise OptionError(
                    f"--by needs a column with one value for each row, known before the decision, "
                    f"and {name!r} is none. {suggest(name, columns, 'columns')} With logs that have "
                    "been read, it must be a feature or one of the extras."
                )
            grouping = Grouping.of(*columns[name], _ASKED_LEVELS)
            is_later = name not in self.study.episodes.features and self._follows_the_action(
                grouping
            )
            panels.append(self._panel(name, grouping, measured=not is_later))
            if is_later:
                note = (
                    f"The action predicts {name!r}, so it may not be known before the decision. "
                    "Its segments would compare unlike users, and get no estimate."
                )
                self.notes[note] = None
        return panels

    def found(self, importance: Mapping[str, float]) -> list[dict[str, Any]]:
        """Of all features, if they are few. Else some users choose them, and the others measure."""
        columns = segment_columns(self.study.episodes, self.study.options)
        features = dict.fromkeys([*importance, *self.study.episodes.features])
        names = [name for name in features if name in columns][:_SEARCHED]
        groupings = {name: Grouping.of(*columns[name], _LEVELS) for name in names}
        groupings = {name: each for name, each in groupings.items() if np.ptp(each.codes)}
        if len(groupings) <= _MOST_UNSEARCHED:
            return [self._panel(name, grouping, True) for name, grouping in groupings.items()]
        lot = unit_interval(mix(self.comparison.terms.user, 0x5E6), self.study.steps.seed)
        searching = lot < _SEARCH_SHARE
        leading = [name for name in groupings if importance.get(name)][: _FOUND // 2]
        varying = sorted(groupings, key=lambda name: -self._variation(groupings[name], searching))
        chosen = list(dict.fromkeys([*leading, *varying]))[:_FOUND]
        self.notes[_SEARCH_NOTE] = None
        return [self._panel(name, groupings[name], ~searching) for name in chosen]

    def _variation(self, grouping: Grouping, among: Column) -> float:
        """How far the gain differs between the segments, as a chi-square less its mean."""
        terms = self.comparison.terms
        codes, values = grouping.codes[terms.rows][among], (terms.weight * terms.values)[among]
        if not len(values) or not values.std():
            return 0.0
        counts, sums = np.bincount(codes), np.bincount(codes, values - values.mean())
        return float((sums[counts > 0] ** 2 / counts[counts > 0] / values.var() - 1).sum())

    def _follows_the_action(self, grouping: Grouping) -> bool:
        """In a segment from before the decision, no action's importance weights average over 1."""
        terms, episodes = self.comparison.terms, self.study.episodes
        if (propensity := self.study.behaviour.propensity) is None:
            return False
        weights = [self.comparison.target.policy.weights.ratio[terms.rows]]
        if episodes.spec.actions.kind == "discrete":
            action = episodes.action[terms.rows]
            commonest = np.argsort(-np.bincount(action))[:_LEVELS]
            weights = [(action == label) / propensity[terms.rows] for label in commonest]
        for weight in weights:
            spread = np.maximum((weight - 1) ** 2, weight * (weight - 1)) * terms.weight**2
            excess = np.bincount(grouping.codes[terms.rows], (weight - 1) * terms.weight)
            noise = np.bincount(grouping.codes[terms.rows], spread)
            if (excess > 4 * np.sqrt(noise)).any():
                return True
        return False

    def _panel(self, name: str, grouping: Grouping, measured: Column | bool) -> dict[str, Any]:
        terms, groups = self.comparison.terms, []
        codes = grouping.codes[terms.rows]
        for code in np.unique(codes):
            gain = self._gain((codes == code) & measured)
            groups.append(
                {
                    "label": grouping.labels[code],
                    "rows": int(np.count_nonzero(grouping.codes == code)),
                    "share": float(np.average(codes == code, weights=terms.weight)),
                    "difference": (-gain if self.study.episodes.minimise else gain).to_dict(),
                    **self.shares.among(grouping.codes[self.described] == code),
                }
            )
        return {"feature": name, "groups": groups}

    def _gain(self, chosen: Column) -> Interval:
        terms = self.comparison.terms
        if self.is_seen or self.comparison.withheld or not chosen.any():
            return Interval()
        spread = terms.spread(chosen)
        if len(np.unique(terms.user[chosen])) < _FEWEST_USERS:
            return Interval(spread.value)
        spread = replace(spread, error=float(np.hypot(spread.error, self._unseen / chosen.sum())))
        if (
            self.own is not self.comparison
            and (shift := self._refit.estimate(chosen)).surprise() > 2
        ):
            self.notes[_REFIT_NOTE] = None
            spread = spread.widened(max(shift.value, 0), max(-shift.value, 0))
            spread = replace(spread, value=spread.value + shift.value, rival=None)
        return spread.interval()

    @cached_property
    def _unseen(self) -> float:
        """The noise of two more large terms. A small segment may happen to lack its rare events."""
        terms = self.comparison.terms
        squares = (terms.weight * (terms.values - terms.estimate().value)) ** 2
        return float(np.sqrt(2 * squares @ squares / (squares.sum() or 1)))

    @cached_property
    def _refit(self) -> Terms:
        """What the policy gains over its stages, less any mean gain, which may be optimism."""
        extra = replace(self.own.terms, values=self.own.terms.values - self.comparison.terms.values)
        return replace(extra, values=extra.values - max(extra.estimate().value, 0))
