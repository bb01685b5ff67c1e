"""The gain by segment: the verdict's own terms, averaged over parts of the users."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from backtrail.episodes import Column, Episodes
from backtrail.episodes.hashing import mix, unit_interval
from backtrail.evaluation.comparison import Comparison
from backtrail.evaluation.intervals import Interval
from backtrail.evaluation.study import Study
from backtrail.explanation.choices import Shares
from backtrail.learners.rules.columns import roundest
from backtrail.spec import OptionError, ReadOptions, spell, suggest

MISSING, OTHER = "(missing)", "(other)"
ROW = ":row"
_MOST_UNSEARCHED, _FOUND, _SEARCHED = 8, 4, 200
_SEARCH_SHARE = 1 / 3
_LEVELS, _ASKED_LEVELS = 8, 30
_FEWEST_USERS = 30


@dataclass(frozen=True, eq=False)
class Grouping:
    """A column, cut into a few segments."""

    labels: list[str]
    codes: Column
    """For each row, a position in `labels`."""

    @classmethod
    def of(cls, values: Column, names: Sequence[str] | None, most: int) -> "Grouping":
        """Each of a few values, the commonest categories, or quartiles. `names` are a category's."""
        if names is None and values.dtype.kind not in "fiuM":
            text = [
                "" if value is None or value != value else spell(value) for value in values.tolist()
            ]
            levels, codes = np.unique(["", *text], return_inverse=True)
            return cls.of(codes[1:] - 1, levels[1:].tolist(), most)
        missing = values < 0 if names is not None else np.isnan(values)
        distinct, counts = np.unique(values[~missing], return_counts=True)
        if names is not None or len(distinct) <= min(most, 12):
            kept = np.sort(distinct[np.argsort(-counts, kind="stable")[:most]])
            labels = [_text(value) if names is None else names[value] for value in kept]
            codes = np.where(np.isin(values, kept), np.searchsorted(kept, values), len(kept))
        else:
            edges = _quartiles(values[~missing])
            labels, codes = _ranges(edges), np.searchsorted(edges, values)
        labels = [*labels, OTHER, MISSING]
        return cls(labels, np.where(missing, len(labels) - 1, codes))


def _text(value: Any) -> str:
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto"))
    return spell(float(str(value))) if isinstance(value, np.floating) else str(value)


def _quartiles(values: Column) -> Column:
    """Round numbers near them."""
    ordered = np.sort(values)
    places, leeway = len(ordered) * np.arange(1, 4) // 4, len(ordered) // 100
    edges = ordered[places]
    if values.dtype.kind != "M":
        spans = zip(ordered[places - leeway], ordered[places + leeway], strict=True)
        edges = np.array([roundest(low, high) if low < high else low for low, high in spans])
    edges = np.unique(edges[edges < ordered[-1]])
    return edges if len(edges) else ordered[ordered < ordered[-1]][-1:]


def _ranges(edges: Column) -> list[str]:
    names = [_text(edge) for edge in edges]
    between = [f"over {low}, up to {high}" for low, high in pairwise(names)]
    return [f"up to {names[0]}", *between, f"over {names[-1]}"]


def _columns(
    episodes: Episodes, options: ReadOptions
) -> dict[str, tuple[Column, Sequence[str] | None]]:
    """What can be cut into segments: its values for each row, and their names if it is a category."""
    found: dict[str, tuple[Column, Sequence[str] | None]] = {}
    for feature in episodes.spec.features:
        values = episodes.features[feature.name]
        if feature.kind == "boolean":
            found[feature.name] = np.nan_to_num(values, nan=-1).astype(int), ("false", "true")
        elif not feature.shape:
            found[feature.name] = values, feature.categories if feature.kind == "category" else None
    found |= {name: (values, None) for name, values in episodes.extras.items() if values.ndim == 1}
    if options.time and episodes.time is not None:
        found[options.time] = episodes.time, None
    if options.agent and episodes.agent is not None:
        found[options.agent] = episodes.agent[episodes.episode_of_row], None
    return found


@dataclass(frozen=True, eq=False)
class Segments:
    """Over several steps, an episode belongs to the segment of its first row."""

    study: Study
    comparison: Comparison
    shown: Episodes
    """The excerpt that `shares` describes, with the column `ROW` of positions in the study."""
    shares: Shares

    def asked(self, names: Sequence[str]) -> tuple[list[dict[str, Any]], list[str]]:
        """The segments of these columns, and notes on them."""
        columns = _columns(self.study.episodes, self.study.options)
        panels, notes = [], []
        for name in dict.fromkeys(names):
            if name not in columns:
                raise OptionError(
                    f"--by needs a column with one value for each row, known before the decision, "
                    f"and {name!r} is none. {suggest(name, columns, 'columns')} With logs that have "
                    "been read, it must be a feature or one of the extras."
                )
            grouping = Grouping.of(*columns[name], _ASKED_LEVELS)
            is_sound = name in self.study.episodes.features or not self._follows_the_action(
                grouping
            )
            panels.append(self._panel(name, grouping, is_sound=is_sound))
            if not is_sound:
                notes.append(
                    f"The action predicts {name!r}, so it was not known before the decision. "
                    "Its segments would compare unlike users, and get no estimate."
                )
        return panels, notes

    def found(self, importance: Mapping[str, float]) -> tuple[list[dict[str, Any]], list[str]]:
        """Of all features, if they are few. Else some users choose them, and the others measure."""
        columns = _columns(self.study.episodes, self.study.options)
        names = [
            name
            for name in dict.fromkeys([*importance, *self.study.episodes.features])
            if name in columns
        ]
        groupings = {name: Grouping.of(*columns[name], _LEVELS) for name in names[:_SEARCHED]}
        groupings = {name: each for name, each in groupings.items() if np.ptp(each.codes)}
        if len(groupings) <= _MOST_UNSEARCHED:
            return [self._panel(name, grouping) for name, grouping in groupings.items()], []
        searching = (
            unit_interval(mix(self.comparison.terms.user, 0x5E6), self.study.steps.seed)
            < _SEARCH_SHARE
        )
        leading = [name for name in groupings if importance.get(name)][: _FOUND // 2]
        varying = sorted(groupings, key=lambda name: -self._variation(groupings[name], searching))
        chosen = list(dict.fromkeys([*leading, *varying]))[:_FOUND]
        note = (
            "The columns of these segments were chosen on a third of the users, and the gains were "
            "measured on the others."
        )
        return [self._panel(name, groupings[name], ~searching) for name in chosen], [note]

    def _variation(self, grouping: Grouping, among: Column) -> float:
        """How far the gain differs between the segments, as a chi-square less its mean."""
        terms = self.comparison.terms
        codes, values = grouping.codes[terms.rows][among], (terms.weight * terms.values)[among]
        if not len(values) or not values.std():
            return 0.0
        counts, sums = np.bincount(codes), np.bincount(codes, values - values.mean())
        return float((sums[counts > 0] ** 2 / counts[counts > 0] / values.var() - 1).sum())

    def _follows_the_action(self, grouping: Grouping) -> bool:
        """In a segment from before the decision, the policy's weights average 1."""
        rows = self.comparison.terms.rows
        if self.comparison.withheld:
            return False
        excess = (
            self.comparison.target.policy.weights.ratio[rows] - 1
        ) * self.comparison.terms.weight
        sums, squares = (np.bincount(grouping.codes[rows], x) for x in (excess, excess**2))
        return bool((sums > 4 * np.sqrt(squares)).any())

    def _panel(
        self, name: str, grouping: Grouping, measured: Column | bool = True, is_sound: bool = True
    ) -> dict[str, Any]:
        terms, groups = self.comparison.terms, []
        codes, shown = grouping.codes[terms.rows], grouping.codes[self.shown.extras[ROW]]
        for code in np.unique(codes):
            own = codes == code
            gain = self._gain(own & measured) if is_sound else Interval()
            groups.append(
                {
                    "label": grouping.labels[code],
                    "rows": int(np.count_nonzero(grouping.codes == code)),
                    "share": float(terms.weight @ own / terms.weight.sum()),
                    "difference": (-gain if self.study.episodes.minimise else gain).to_dict(),
                    **self.shares.among(shown == code),
                }
            )
        return {"feature": name, "groups": groups}

    def _gain(self, chosen: Column) -> Interval:
        terms = self.comparison.terms
        if self.comparison.withheld or not chosen.any():
            return Interval()
        gain = terms.mean(chosen)
        is_small = len(np.unique(terms.user[chosen])) < _FEWEST_USERS
        return Interval(gain.estimate) if is_small else gain
