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


def memory_of(
    values: Values,
    basis: StateBasis,
    features: Column,
    actions: Column,
    ratio: Column,
    occupancy: Column,
    weight: Column,
    timed: bool,
) -> Memory:
    """Regress residuals on history, with the state's own part taken out of the history first.

    Taking it out keeps a slightly wrong Q from looking like hidden state.
    """
    steps, rows = values.steps, values.steps.fit_rows
    if np.count_nonzero(steps.episodes.step[rows]) < 30 or _exact(values):
        return Memory()
    tamed = np.minimum(ratio, max(np.quantile(ratio[rows], 0.98), 2.0))
    weight = (weight + tamed * steps.balance * steps.row_weight)[rows] / 2
    states = basis.values[rows].astype(float)
    weighted = states.T * weight
    inverse = np.linalg.inv(weighted @ states + 1e-2 * np.eye(states.shape[1]))

    def unexplained(columns: Column) -> Column:
        return np.asarray(columns[rows] - states @ (inverse @ (weighted @ columns[rows])))

    pushes = _pushes(steps, basis, actions, tamed)
    traces = np.hstack(
        [fading_sums(steps.episodes, pushes, decay)[: len(steps)] for decay in _DECAYS]
    )
    past = np.column_stack([values.residual, values.reward, features[: len(steps), :4]])
    past = (past - past[rows].mean(axis=0)) / np.maximum(past[rows].std(axis=0), 1e-300)
    others = np.hstack(
        [fading_sums(steps.episodes, past, decay)[: len(steps)] for decay in (0.0, 0.8)]
    )
    history = unexplained(np.hstack([traces, others]))
    residual = unexplained(values.residual[:, None])
    scores = history * weight[:, None] * residual
    # Users differ in lasting ways that no action changes, and so do a model's errors about them.
    total, step = (
        fading_sums(steps.episodes, past[:, :1], 1.0)[: len(steps)],
        steps.episodes.step[:, None],
    )
    level = unexplained(total / (step + np.array([0.5, 5])))
    both, root = np.hstack([residual, history]), np.sqrt(weight)[:, None]
    both -= level @ np.linalg.lstsq(level * root, both * root)[0]
    explained = _explained(scores)
    changing = _explained(both[:, 1:] * weight[:, None] * both[:, :1])

    count = traces.shape[1]
    # A lasting level makes the scores of one episode alike, so they count as one where that is worse.
    starts = np.flatnonzero(np.diff(steps.episodes.episode_of_row[rows], prepend=-1))
    terms = (scores[:, :count], np.add.reduceat(scores[:, :count], starts))
    errors = np.sqrt(np.max([(part**2).sum(axis=0) for part in terms], axis=0)) + 1e-300
    surprises = scores[:, :count].sum(axis=0) / errors
    # How far the policy moves each trace, times the share of it that the state does not hold.
    moved = (occupancy * (ratio - 1))[:, None] * pushes
    shifts = np.concatenate([_afterlife(steps, occupancy, d, timed) @ moved for d in _DECAYS])
    whole = weight @ (traces[rows] - traces[rows].mean(axis=0)) ** 2
    effects = errors * shifts / len(steps.episodes) / np.maximum(whole, 1e-300)
    # A trace that the state holds, or that the policy does not move, can do no harm.
    matters = (weight @ history[:, :count] ** 2 > 0.02 * whole) & (whole > 1e-6 * len(rows))
    sizes = np.abs(surprises) * matters
    telling = sizes > 2 if sizes.max() > 2 else matters
    worst = int(np.argmax((sizes + 2) * np.abs(effects) * telling))
    effect = float(effects[worst] * matters[worst])
    return Memory(float(sizes.max()), surprises[worst] * effect, abs(effect), explained, changing)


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


def _pushes(steps: Steps, basis: StateBasis, actions: Column, ratio: Column) -> Column:
    """Two measures of how far each logged action leaned the policy's way, by chance alone."""
    rows = steps.fit_rows
    lean = ratio - ratio[rows].mean()
    chosen = actions[rows] - actions[rows].mean(axis=0, dtype=float)
    favour = np.linalg.solve(chosen.T @ chosen + np.eye(chosen.shape[1]), chosen.T @ lean[rows])
    favoured, states = actions @ favour, basis.values[rows].astype(float)
    usual = np.linalg.solve(states.T @ states + np.eye(states.shape[1]), states.T @ favoured[rows])
    favoured -= basis.values[: len(steps)] @ usual.astype(np.float32)
    return np.asarray(np.stack([lean, favoured], axis=1) * steps.known[:, None])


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
