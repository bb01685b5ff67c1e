"""The logging policy: its propensities as logged, or else fitted and calibrated."""

from dataclasses import dataclass

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.basis import Group, StateBasis
from backtrail.evaluation.ridge import chosen_penalties
from backtrail.evaluation.steps import FOLDS, Steps
from backtrail.policy.distribution import Layout
from backtrail.spec import CompositeActions, DiscreteActions

_ROWS = 25_000
_CERTAIN = 1 - 1e-6


@dataclass(frozen=True, eq=False)
class Behaviour:
    """What is known of how the logged actions were chosen."""

    propensity: Column | None
    """None where there is nothing honest to weight by."""
    estimated: bool = False
    flaw: str | None = None
    """Why the log cannot show what other actions would have done."""
    fit: dict[str, float] | None = None
    """How well estimated propensities did on held-out rows."""


DETERMINISTIC = (
    "The logging policy is deterministic, or nearly so: the log never shows what another action "
    "would have brought in the same situation."
)
_TOO_SMOOTH = (
    "No propensities were logged, and the logged actions are more predictable than a model of them "
    "can capture, as with a deterministic rule. Estimated propensities would invent overlap."
)


def behaviour_of(steps: Steps, basis: StateBasis) -> Behaviour:
    episodes = steps.episodes
    logged, actions = episodes.propensity, episodes.spec.actions
    if logged is not None and np.isfinite(logged[steps.known]).all():
        free = steps.known
        if episodes.allowed is not None:
            free = free & (episodes.allowed.sum(axis=1) > 1)
        certain = actions.kind == "discrete" and (logged[free] >= _CERTAIN).all()
        return Behaviour(logged, flaw=DETERMINISTIC if certain else None)
    if isinstance(actions, CompositeActions):
        flaw = (
            "No propensities were logged, and they cannot be estimated for actions of mixed parts."
        )
        return Behaviour(None, True, flaw)
    rows = steps.fit_rows[:: 1 + len(steps.fit_rows) // _ROWS]
    if len(rows) < 2 * FOLDS:
        return Behaviour(
            None, True, "No propensities were logged, and too few rows to estimate them."
        )
    fit = _fit_labels if isinstance(actions, DiscreteActions) else _fit_numbers
    fitted = fit(steps, basis, rows)
    if logged is None or fitted.propensity is None:
        return fitted
    filled = np.where(np.isfinite(logged), logged, fitted.propensity)
    return Behaviour(filled, True, fitted.flaw, fitted.fit)


def action_noise(steps: Steps, basis: StateBasis) -> tuple[Column, Column]:
    """The logged numbers less their cross-fitted mean, and each entry's deviation."""
    episodes = steps.episodes
    numbers = episodes.action[:, Layout.of(episodes.spec.actions).numbers]
    centred = np.nan_to_num(numbers - np.nanmean(numbers, axis=0))
    scale = np.where(centred.std(axis=0) > 0, centred.std(axis=0), 1.0)
    rows = steps.fit_rows[:: 1 + len(steps.fit_rows) // _ROWS]
    if len(rows) >= 2 * FOLDS and centred.size:
        x, target = basis.values[rows].astype(float), centred[rows] / scale
        penalties = np.diag(_penalties(x, target, basis.groups))
        for fold in range(FOLDS):
            used, held_out = steps.fold[rows] != fold, np.flatnonzero(steps.fold == fold)
            solution = np.linalg.solve(x[used].T @ x[used] + penalties, x[used].T @ target[used])
            centred[held_out] -= basis.values[held_out] @ solution * scale
    residual = np.where(np.isnan(numbers), np.nan, centred)
    return residual, np.sqrt(np.nanmean(residual**2, axis=0))


def _penalties(x: Column, target: Column, groups: Column) -> Column:
    target = target - target.mean(axis=0)
    return chosen_penalties(x.T @ x, x.T @ target, float((target**2).sum()), len(x), groups)


def _fit_numbers(steps: Steps, basis: StateBasis, rows: Column) -> Behaviour:
    """A fitted mean, and for each entry the density of what it leaves, whatever its shape."""
    residual, noise = action_noise(steps, basis)
    spread = np.nanstd(steps.episodes.action, axis=0)
    varying = np.flatnonzero(spread > 0)
    if not len(varying) or (noise < 0.05 * spread).any():
        return Behaviour(None, True, DETERMINISTIC)
    if _neighbours_agree(basis, rows, np.nan_to_num(residual[:, varying[0]])):
        return Behaviour(None, True, _TOO_SMOOTH)
    logs = np.zeros(len(steps))
    for entry in varying:
        present = ~np.isnan(residual[:, entry])
        logs[present] += np.log(_density(residual[present, entry]))
    return Behaviour(np.exp(np.maximum(logs, -600)), True, fit={"log_loss": float(-logs.mean())})


def _density(values: Column) -> Column:
    """A kernel estimate at each value, on a grid."""
    low, high = np.quantile(values, [0.25, 0.75])
    width = 0.6 * max(min(values.std(), high - low), 0.05 * values.std()) * len(values) ** -0.2
    bins = int(np.clip(3 * np.ptp(values) / width, 30, 100_000))
    counts, edges = np.histogram(values, bins)
    kernel = np.exp(-0.5 * (np.arange(-12, 13) / 3) ** 2)
    inside = np.convolve(np.ones(bins), kernel, "same")
    smooth = np.convolve(counts, kernel, "same") / inside / (len(values) * (edges[1] - edges[0]))
    return np.asarray(np.interp(values, (edges[1:] + edges[:-1]) / 2, smooth))


def _fit_labels(steps: Steps, basis: StateBasis, rows: Column) -> Behaviour:
    """Plain cross-entropy, then a temperature and a uniform share fitted on held-out rows."""
    episodes = steps.episodes
    action, labels = episodes.action, episodes.spec.actions.size
    possible = np.broadcast_to(np.bincount(action, minlength=labels) > 0, (len(steps), labels))
    if episodes.allowed is not None:
        possible = (possible & episodes.allowed) | (action[:, None] == np.arange(labels))
    free = rows[possible[rows].sum(axis=1) > 1]
    if not len(free):
        return Behaviour(None, True, DETERMINISTIC)
    x, taken = basis.values[rows].astype(float), np.eye(labels)[action[rows]]
    curvature = float(taken.var(axis=0).sum() / possible.any(axis=0).sum()) + 1e-6
    penalties = curvature * np.maximum(_penalties(x, taken, basis.groups), 1.0)
    penalties[0] = 1e-3
    scores = np.zeros((len(steps), labels), np.float32)
    for fold in range(FOLDS):
        used, held_out = steps.fold[rows] != fold, np.flatnonzero(steps.fold == fold)
        solution = _logistic(x[used], taken[used], possible[rows[used]], penalties, curvature)
        scores[held_out] = basis.values[held_out] @ solution
    sharpness, uniform = _calibrate(scores[free], possible[free], action[free])
    chances = _chances(scores, possible, sharpness, uniform)
    propensity = chances[np.arange(len(steps)), action].astype(float)
    likeliest = chances.max(axis=1)
    right = chances.argmax(axis=1) == action
    # A rule's mistakes lie on its borders. Exploration makes them where the model is sure too.
    sure = free[likeliest[free] >= np.median(likeliest[free])]
    if right[sure].mean() > 0.998 and right[free].mean() > 0.9:
        return Behaviour(None, True, DETERMINISTIC)
    if _neighbours_agree(basis, rows, right - likeliest):
        return Behaviour(None, True, _TOO_SMOOTH)
    rare = possible[free] & (chances[free] < 0.5 / labels)
    fit = {
        "log_loss": float(-np.log(propensity[free]).mean()),
        "temperature": 1 / sharpness,
        "uniform_share": uniform,
        "rare_actions_expected": float(chances[free][rare].sum()),
        "rare_actions_seen": float(rare[np.arange(len(free)), action[free]].sum()),
    }
    return Behaviour(propensity, True, fit=fit)


def _chances(scores: Column, possible: Column, sharpness: float = 1, uniform: float = 0) -> Column:
    scores = np.where(possible, scores * sharpness, -np.inf)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    even = possible / possible.sum(axis=1, keepdims=True)
    return np.asarray((1 - uniform) * odds / odds.sum(axis=1, keepdims=True) + uniform * even)


def _logistic(
    x: Column, taken: Column, possible: Column, penalties: Column, curvature: float
) -> Column:
    from scipy.optimize import minimize

    # In these coordinates the loss is nearly round, so a few iterations are enough.
    whiten = np.linalg.inv(np.linalg.cholesky(curvature * x.T @ x + np.diag(penalties))).T
    shape = (x.shape[1], taken.shape[1])

    def loss(flat: Column) -> tuple[float, Column]:
        solution = whiten @ flat.reshape(shape)
        chances = _chances(x @ solution, possible)
        pull = penalties[:, None] * solution
        value = -np.log((chances * taken).sum(axis=1) + 1e-300).sum() + (pull * solution).sum() / 2
        return float(value), (whiten.T @ (x.T @ (chances - taken) + pull)).ravel()

    options = {"maxiter": 25, "ftol": 1e-5}
    found = minimize(loss, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(whiten @ found.x.reshape(shape))


def _calibrate(scores: Column, possible: Column, action: Column) -> tuple[float, float]:
    """The sharpness and uniform share under which held-out actions are likeliest."""
    even, uniforms = 1 / possible.sum(axis=1), np.append(np.geomspace(1e-3, 0.9, 40), 1e-4)
    best = (-np.inf, 1.0, 1e-4)
    for sharpness in 1.15 ** np.array([-8, -4, -2, -1, 0, 1, 2, 3, 5, 8, 12, 16]):
        own = _chances(scores, possible, sharpness)[np.arange(len(action)), action]
        fits = np.log(np.outer(1 - uniforms, own) + np.outer(uniforms, even)).sum(axis=1)
        best = max(best, (float(fits.max()), float(sharpness), float(uniforms[fits.argmax()])))
    return best[1:]


def _neighbours_agree(basis: StateBasis, rows: Column, residual: Column) -> bool:
    """Whether the model errs alike on the most similar rows, which chance would not do."""
    rows = rows[:: 1 + len(rows) // 3000]
    x = basis.values[rows][:, basis.groups == Group.STRONG][:, :16]
    if len(rows) < 100 or not x.size or not residual[rows].std():
        return False
    distances = (x**2).sum(axis=1) - 2 * x @ x.T
    # Among equal rows, each takes the next one as its neighbour.
    order = np.arange(len(rows), dtype=np.float32)
    distances += (order - order[:, None]) % len(rows) * np.float32(1e-3 / len(rows))
    np.fill_diagonal(distances, np.inf)
    own = residual[rows] - residual[rows].mean()
    link = own @ own[distances.argmin(axis=1)] / (own @ own)
    return bool(link > max(0.25, 5 / np.sqrt(len(rows))))
