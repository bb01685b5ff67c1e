"""Does a row's state say all that matters? If so, earlier rows cannot predict its residual."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from backtrail.episodes import Column, discounted_sums
from backtrail.evaluation.basis import StateBasis
from backtrail.evaluation.estimators import Values
from backtrail.evaluation.steps import Steps, fading_sums

_DECAYS = (0.5, 0.95)


@dataclass(frozen=True)
class Memory:
    """What earlier rows say of the residuals, beyond what the state says."""

    surprise: float = 0.0
    """Of the strongest link to earlier actions, in standard errors."""
    bias: float = 0.0
    """What that link would add to the policy's value."""
    error: float = 0.0
    explained: float = 0.0
    """The share of the residuals' variance that earlier rows predict, if beyond doubt."""
    changing: float = 0.0
    """The same, less what a level that stays put for the whole episode accounts for."""

    @property
    def fails(self) -> bool:
        """Whether earlier actions clearly have effects that the state does not hold."""
        return self.surprise > (2.5 if self.explained > 0.05 and not self.drifts else 3.3)

    @property
    def drifts(self) -> bool:
        """Whether something hidden comes and goes within episodes, be it by actions or not."""
        return self.changing > 0.05

    @property
    def suspect(self) -> bool:
        return self.surprise > 2.0 or self.explained > 0.005


class MarkovTest:
    """Regresses residuals on history, with the state's own part taken out of the history first.

    Taking it out keeps a slightly wrong Q from looking like hidden state.
    """

    def __init__(
        self,
        steps: Steps,
        basis: StateBasis,
        features: Column,
        actions: Column,
        weight: Column,
        timed: bool,
    ) -> None:
        self.steps, self.rows, self.actions, self.timed = steps, steps.fit_rows, actions, timed
        self.all_states, self.weight = basis.values[: len(steps)], weight[self.rows]
        self.states = basis.values[self.rows]
        self.inverse = _inverse_gram(self.states)
        self.features = features[: len(steps), :4]

    def memory(self, values: Values, ratio: Column, occupancy: Column) -> Memory:
        steps, rows = self.steps, self.rows
        if np.count_nonzero(steps.episodes.step[rows]) < 30 or _exact(values):
            return Memory()
        tamed = np.minimum(ratio, max(np.quantile(ratio[rows], 0.98), 2.0))
        # Halfway between the log's rows and those that speak for the policy.
        weight = (self.weight + (tamed * steps.balance * steps.row_weight)[rows]) / 2
        pushes = self._pushes(tamed)
        traces = self._fading(pushes, _DECAYS)
        past = np.column_stack([values.residual, values.reward, self.features])
        past = (past - past[rows].mean(axis=0)) / np.maximum(past[rows].std(axis=0), 1e-300)
        # Users differ in lasting ways that no action changes, and so do a model's errors about them.
        step = steps.episodes.step[rows, None]
        level = self._fading(past[:, :1], (1.0,)) / (step + np.array([0.5, 5]))
        columns = [level, values.residual[rows, None], traces, self._fading(past, (0.0, 0.8))]
        level, both = np.split(self._beyond_state(np.hstack(columns), weight), [2], axis=1)
        scores = both[:, 1:] * weight[:, None] * both[:, :1]
        weighted = level.T * weight
        beyond_level = both - level @ np.linalg.lstsq(weighted @ level, weighted @ both)[0]
        changing = _explained(beyond_level[:, 1:] * weight[:, None] * beyond_level[:, :1])

        count = traces.shape[1]
        sums, errors = scores[:, :count].sum(axis=0), self._errors(scores[:, :count])
        # What one standard error of each trace's effect would add to the policy's value.
        moved = (occupancy * steps.row_weight * (ratio - 1))[:, None] * pushes
        shifts = [_afterlife(steps, occupancy, decay, self.timed) @ moved for decay in _DECAYS]
        whole = weight @ (traces - traces.mean(axis=0)) ** 2
        effects = errors * np.concatenate(shifts) / len(steps.episodes) / np.maximum(whole, 1e-300)
        # A trace that the state holds, or that the policy does not move, can do no harm.
        unheld = weight @ both[:, 1 : 1 + count] ** 2
        matters = (unheld > 0.02 * whole) & (whole > 1e-6 * len(rows))
        sizes = np.abs(sums / errors) * matters
        telling = sizes > 2 if sizes.max() > 2 else matters
        worst = int(np.argmax((sizes + 2) * np.abs(effects) * telling))
        effect = float(effects[worst] * matters[worst])
        bias = float(sums[worst] / errors[worst] * effect)
        return Memory(float(sizes.max()), bias, abs(effect), _explained(scores), changing)

    def _fading(self, values: Column, decays: tuple[float, ...]) -> Column:
        return np.hstack([fading_sums(self.steps.episodes, values, d)[self.rows] for d in decays])

    def _beyond_state(self, columns: Column, weight: Column) -> Column:
        """What a weighted regression on the state leaves of each column."""
        root = np.sqrt(weight, dtype=np.float32)[:, None]
        scaled = self.states * root
        slopes = _inverse_gram(scaled) @ (scaled.T @ (columns * root).astype(np.float32))
        return np.asarray(columns - self.states @ slopes.astype(np.float32))

    def _errors(self, scores: Column) -> Column:
        """A lasting level makes the scores of one episode alike, so they count as one if that is worse."""
        starts = np.flatnonzero(np.diff(self.steps.episodes.episode_of_row[self.rows], prepend=-1))
        by_row, by_episode = ((x**2).sum(axis=0) for x in (scores, np.add.reduceat(scores, starts)))
        return np.asarray(np.sqrt(np.maximum(by_row, by_episode)) + 1e-300)

    def _pushes(self, ratio: Column) -> Column:
        """Two measures of how far each logged action leaned the policy's way, by chance alone."""
        rows, actions = self.rows, self.actions
        lean = ratio - ratio[rows].mean()
        chosen = actions[rows] - actions[rows].mean(axis=0, dtype=float)
        favour = np.linalg.solve(chosen.T @ chosen + np.eye(chosen.shape[1]), chosen.T @ lean[rows])
        favoured = actions @ favour
        usual = self.inverse @ (self.states.T @ favoured[rows].astype(np.float32))
        favoured -= self.all_states @ usual.astype(np.float32)
        return np.asarray(np.stack([lean, favoured], axis=1) * self.steps.known[:, None])


def _inverse_gram(x: Column) -> Column:
    """With a ridge that is larger than the rounding of 32-bit sums."""
    gram = (x.T @ x).astype(float)
    return np.linalg.inv(gram + (1e-2 + 1e-5 * gram[0, 0]) * np.eye(len(gram)))


def step_matters(values: Values) -> bool:
    """Whether the residuals of a model that ignores the step depend on it."""
    steps, rows = values.steps, values.steps.fit_rows
    step = steps.episodes.step[rows]
    if len(rows) < 30 or not step.any() or _exact(values):
        return False
    ending = steps.discount[rows] == 0
    busiest = np.bincount(step, ending).argmax()
    shapes = np.stack([step, step == 0, step == step.max(), step == busiest], axis=1).astype(float)
    shapes -= shapes.mean(axis=0)
    residual = values.residual[rows]
    return _explained(shapes * (residual - residual.mean())[:, None]) > 0.002


def _exact(values: Values) -> bool:
    """Whether the residuals are only what penalties and rounding leave, which follows patterns too."""
    reward, residual = (x[values.steps.known] for x in (values.reward, values.residual))
    return bool(residual.std() <= 0.01 * reward.std() + 1e-7 * np.abs(values.v).max())


def _afterlife(steps: Steps, occupancy: Column, decay: float, timed: bool) -> Column:
    """For each row, the discounted sum over later steps of what is left of its trace."""
    if timed:
        lasting = decay * steps.discount
        return discounted_sums(steps.discount, lasting, steps.episodes.last_rows)
    going_on = float(np.clip(1 - len(steps.episodes) / max(occupancy.sum(), 1), 0, 1))
    return np.full(len(steps), going_on / (1 - decay * going_on))


def _explained(scores: Column) -> float:
    """From products of predictors and residuals: the share of variance, or 0 if it may be luck."""
    sizes = np.sqrt((scores**2).sum(axis=0))
    scores = scores[:, sizes > 0] / sizes[sizes > 0]
    if not scores.size:
        return 0.0
    variances, directions = np.linalg.eigh(scores.T @ scores)
    kept = variances > 1e-4
    statistic = float(((scores.sum(axis=0) @ directions[:, kept]) ** 2 / variances[kept]).sum())
    lucky = chdtrc(kept.sum(), statistic) > 1e-3
    return 0.0 if lucky else (statistic - int(kept.sum())) / len(scores)
