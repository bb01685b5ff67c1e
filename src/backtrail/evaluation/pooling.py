"""Weights that let similar actions and similar rows speak for a policy that the log seldom matches.

A row's weight is the sum of three parts, each divided by the row's propensity:

1. the policy's chance, on this row, of the actions that the logged one stands in for as a neighbour
   (as in MIPS, Saito and Joachims 2022, and OffCEM, Saito et al. 2023);
2. the policy's share of the logged action over all rows, less what the first part gave that action,
   so that an action's own effect is measured on its own rows, however it arises;
3. a calibration (Deville and Särndal 1992) that balances every column of the outcome model, so that
   its errors neither bias the estimate nor go uncounted.

Each stage of a policy gets its weights from its own rows alone, so that it is never credited with
outcomes that it learned from.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from backtrail.episodes import Column
from backtrail.evaluation.choices import Choices
from backtrail.evaluation.descriptions import Descriptions
from backtrail.evaluation.intervals import effective_size
from backtrail.evaluation.neighbours import Neighbours
from backtrail.evaluation.nuisances import REWARD, Nuisances
from backtrail.evaluation.own_effects import Departures, OwnEffects
from backtrail.evaluation.picks import blocks_of_rows
from backtrail.evaluation.propensity_weights import PropensityWeights
from backtrail.evaluation.ridge import starting_penalties
from backtrail.spec import Label, spell

FEWEST_ACTIONS = 30
"""Fewer logged actions cannot show what is usual for an action."""
_ROWS_PER_ROOT = 5
"""Neighbours are so many that this multiple of the root of the log's size matches a policy."""
_LEAST_RELEVANCE = 0.02
_MOST_PASSED_OVER = 0.4
_WORST_OF_UNTAKEN = 2.5
"""In deviations of logged actions' own effects: how much worse the rest are, if that share of a
normal population was passed over for being the worst."""


@dataclass(frozen=True, eq=False)
class Pooled:
    """One policy's pooled weights, and the shares of its choices that are judged in each way."""

    ratio: Column
    """For each row. It may be negative."""
    smooth: Column
    """The first part alone, which is a ratio of probabilities."""
    calibration: Column
    """The third part."""
    borrowed: float
    """Of logged actions whose own effect is taken from their neighbours."""
    new: float
    """Of actions that were never logged, and resemble logged ones."""
    new_doubt: float
    """That share, times how many deviations of own effects they may lie from their neighbours."""
    outside: float
    """Of actions that were never logged, and resemble none."""
    passed_over: float
    """Of actions that were never logged, by a logging policy that kept to a part of its table."""
    unmatched: float
    """Of choices on rows where the logging policy takes not even a neighbour."""
    concentration: float
    """The root of the sum of the squared shares of all actions: 1 if it always takes the same."""
    rivals: tuple[Column, ...] = field(default=())
    """Ratios that assume less."""

    def towards(self, other: "Pooled", share: float) -> "Pooled":
        """Every field is linear in how much of the second part is used."""
        mixed = {
            name: (1 - share) * value + share * getattr(other, name)
            for name, value in vars(self).items()
            if name != "rivals"
        }
        return Pooled(**mixed)


class Pooler:
    """What pooling needs of one log, whatever the policy."""

    def __init__(
        self, models: Nuisances, descriptions: Descriptions, weights: PropensityWeights
    ) -> None:
        self.models, self.steps = models, models.steps
        self.descriptions, self.weights = descriptions, weights
        self.fitter = models.value_fitter
        self._columns = models.ranked.values[: len(self.steps), : self.fitter.shared + 8]

    @classmethod
    def of(cls, models: Nuisances) -> "Pooler | None":
        descriptions, weights = models.descriptions, models.propensity_weights
        if descriptions is None or weights is None or models.is_logged.sum() < FEWEST_ACTIONS:
            return None
        return cls(models, descriptions, weights)

    def departures(self, residual: Column) -> Departures:
        effects = self._own_effects(residual)
        variances = effects.slopes(self._columns[self.steps.known])[0]
        clear = variances[self._sloped].sum()
        slopes = (math.sqrt(max(each, 0)) for each in (clear, variances.sum() - clear))
        return Departures(effects.deviation(self.descriptions.values.shape[1]), *slopes)

    def _own_effects(self, residual: Column) -> OwnEffects:
        rows, steps = self.steps.known, self.steps
        weight = (self.weights.even * steps.row_weight)[rows]
        return OwnEffects(
            steps.episodes.action[rows], weight, residual[rows], self.neighbours.of_logged
        )

    @cached_property
    def _sloped(self) -> Column:
        """The columns along which actions differ in ways that their descriptions miss."""
        model = self.models.model(REWARD)
        effects = self._own_effects(model.target - model.logged)
        return effects.slopes(self._columns[self.steps.known])[1]

    @cached_property
    def _row_shapes(self) -> Column:
        """Own effects are measured as a linear function of these."""
        columns = self._columns[:, self._sloped]
        return np.column_stack([np.ones(len(columns)), columns, columns > columns.mean(axis=0)])

    @cached_property
    def neighbours(self) -> Neighbours:
        logged = int(np.count_nonzero(self.weights.trust))
        matches = _ROWS_PER_ROOT * math.sqrt(len(self.steps))
        count = logged * matches / effective_size(self.models.evenness)
        count = np.clip(count, 5, min(logged // 4, 500))
        return Neighbours(self.descriptions, self._relevance(), self.weights.trust, int(count))

    def _relevance(self) -> Column:
        """For each column of the descriptions: its link to the reward, beyond chance."""
        links = self.fitter.links(self.models.outcome(REWARD).values)
        chance = links.shape[1] + 2 * math.sqrt(2 * links.shape[1])
        excess = np.maximum((links**2).sum(axis=1) - chance, 0)
        spread = np.maximum(self.descriptions.values[self.weights.trust > 0].var(axis=0), 0.25)
        return np.asarray(np.sqrt(excess / spread / max(excess.max(), 1) + _LEAST_RELEVANCE))

    def pool(self, choices: Choices) -> tuple[Pooled, Pooled]:
        """The weights without the second part, and with it."""
        steps, stage = self.steps, choices.stages(self.steps)
        picked = np.flatnonzero(choices.by_label.sum(axis=0))
        stand_ins, outside = self.neighbours.of(picked)
        weight = steps.known * steps.row_weight / (steps.known @ steps.row_weight)
        by_stage = [
            np.flatnonzero((stage == k) & steps.known) for k in np.unique(stage[steps.known])
        ]
        smooth, own, lent = np.zeros((3, len(steps)))
        for rows in by_stage:
            chances = csr_array(choices.by_label[rows])
            smooth[rows] = self._by_neighbours(rows, chances, stand_ins)
            own[rows], lent[rows] = self._by_own_rows(rows, chances, stand_ins)
        unmatched = _shortfall(smooth, weight, 1.0, errors=2)
        smooth /= max(weight @ smooth, 0.5)

        shares, is_logged = weight @ choices.by_label[: len(steps)], self.models.is_logged
        logged, inside = shares[is_logged].sum(), shares[~is_logged & ~outside].sum()
        # What is missing beyond chance belongs to actions too rare to show up in these rows.
        measured = max(min(logged - _shortfall(own, weight, logged, errors=1), 2 * weight @ own), 0)
        own = measured * (
            own / max(weight @ own, 1e-9) - lent / max(weight @ lent, logged / 2, 1e-9)
        )
        without, with_own = calibrations = np.zeros((2, len(steps)))
        for rows in by_stage:
            ratios = smooth[rows], smooth[rows] + own[rows]
            calibrations[:, rows] = self._calibrations(rows, choices, ratios)

        is_selective = self._is_selective(choices)
        new = shares * (~is_logged & ~outside & (not is_selective))
        by_neighbours = Pooled(
            ratio=smooth + without,
            smooth=smooth,
            calibration=without,
            borrowed=logged,
            new=new.sum(),
            new_doubt=self._doubt(new, choices),
            outside=max(1 - logged - inside, 0),
            passed_over=inside * is_selective,
            unmatched=unmatched,
            concentration=float(np.linalg.norm(shares)),
        )
        changes = {"calibration": with_own, "borrowed": logged - measured}
        return by_neighbours, replace(by_neighbours, ratio=smooth + own + with_own, **changes)

    def _by_neighbours(self, rows: Column, chances: Any, stand_ins: Any) -> Column:
        entries, action = chances.tocoo(), self.steps.episodes.action[rows]
        if not entries.nnz:
            return np.zeros(len(rows))
        shares = entries.data * stand_ins[entries.col, action[entries.row]]
        return np.asarray(np.bincount(entries.row, shares, len(rows)) * self.weights.inverse[rows])

    def _by_own_rows(self, rows: Column, chances: Any, stand_ins: Any) -> tuple[Column, Column]:
        """The two sides of the second part."""
        weight = self.steps.row_weight[rows] / self.steps.row_weight[rows].sum()
        shapes, action = self._row_shapes[rows], self.steps.episodes.action[rows]
        # For each label: the regression of the policy's chance of it on the rows' shapes.
        moments = chances.T @ (shapes * weight[:, None]) * self.models.is_logged[:, None]
        slopes = moments @ np.linalg.pinv((shapes.T * weight) @ shapes, 1e-6, hermitian=True)
        own, lent = (
            (shapes * each[action]).sum(axis=1) * self.weights.inverse[rows]
            for each in (slopes, stand_ins.T @ slopes)
        )
        return own, lent

    def _calibrations(self, rows: Column, choices: Choices, ratios: tuple[Column, ...]) -> Column:
        """For each set of ratios: the least change under which the logged rows match the policy's."""
        fitter, weight = self.fitter, self.steps.row_weight[rows]
        gaps = np.zeros((len(ratios), len(fitter.groups)))
        for part in blocks_of_rows(len(rows), 64):
            logged = fitter.design(rows[part], fitter.actions)
            gaps += replace(logged, actions=choices.expected[rows[part]]).sums(weight[part])
            gaps -= [logged.sums((weight * ratio)[part]) for ratio in ratios]
        share = fitter.weight[rows].sum() / fitter.weight[self.steps.fit_rows].sum()
        gram = share * fitter.grams.sum(axis=0) + np.diag(starting_penalties(fitter.groups))
        changes = np.zeros((len(ratios), len(rows)))
        for change, direction in zip(changes, np.linalg.solve(gram, gaps.T).T, strict=True):
            for part in blocks_of_rows(len(rows), 64):
                level, effects = fitter.split(rows[part], direction)
                change[part] = level + (effects * fitter.actions[rows[part]]).sum(axis=1)
        return np.asarray(changes * fitter.weight[rows] / weight)

    def _doubt(self, new: Column, choices: Choices) -> float:
        """Nobody can have picked by own effects among actions that came after policy and log."""
        table = self.descriptions.table
        assert table is not None
        trained = None if choices.target is None else choices.target.catalogue
        later = np.zeros(len(new), bool) if trained is None else ~_among(table.ids, trained.trained)
        if (later & self.models.is_logged).any():
            later[:] = False
        by_chance = new[later].sum() + np.linalg.norm(new[later])
        return float(by_chance + _WORST_OF_UNTAKEN * new[~later].sum())

    def _is_selective(self, choices: Choices) -> bool:
        """Whether so much of the table was never taken that the rest may be the pick of it."""
        table, counts = self.descriptions.table, self.descriptions.counts
        assert table is not None
        trained = None if choices.target is None else choices.target.catalogue
        if (allowed := self.steps.episodes.allowed) is not None:
            counts = counts[allowed.any(axis=0)]
        else:
            counts = counts[table.listed | (counts > 0)] if trained is None else trained.logged
        once, twice = (np.count_nonzero(counts == times) for times in (1, 2))
        # Those that only chance has kept out of the log count as taken (Chao 1984).
        reached = np.count_nonzero(counts) + once * (once - 1) / (2 * (twice + 1))
        return bool(reached < (1 - _MOST_PASSED_OVER) * len(counts))


def _shortfall(ratio: Column, weight: Column, wanted: float, errors: float) -> float:
    """How far the weighted mean falls short of `wanted`, beyond so many standard errors."""
    mean = weight @ ratio
    return float(max(wanted - mean - errors * np.linalg.norm(weight * (ratio - mean)), 0))


def _among(labels: Sequence[Label], known: Sequence[Label]) -> Column:
    spelled = set(map(spell, known))
    return np.array([spell(label) in spelled for label in labels])
