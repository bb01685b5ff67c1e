"""The logging policy: its propensities as logged, or else fitted and calibrated."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import log_softmax

from backtrail.episodes import Column
from backtrail.evaluation.basis import Group, StateBasis
from backtrail.evaluation.causes import clearest_predictor
from backtrail.evaluation.descriptions import Descriptions
from backtrail.evaluation.rare_propensities import rare_propensities
from backtrail.evaluation.ridge import chosen_penalties
from backtrail.evaluation.steps import FOLDS, Steps
from backtrail.evaluation.trees import SETTINGS, boost, cross_fit, screen, tree_rows, with_products
from backtrail.policy.distribution import Layout
from backtrail.regression import AdditiveModel, fit_classifier
from backtrail.spec import CompositeActions, DiscreteActions

_ROWS = 25_000
_TREE_LABELS = 8
_TREE_SHARES = (0.2, 0.5, 0.8, 1.0)
_FEW_BLANK = 0.02
CERTAIN = 1 - 1e-6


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
    blank: Column = field(default_factory=lambda: np.zeros(1, bool))
    """The rows whose propensity is estimated."""
    fitted: Column | None = None
    """The estimate for every row, even those with a logged propensity."""
    chances: Column | None = None
    """The estimate for every label."""
    tendency: Column | None = None
    """(rows, a few): the fitted chances of the commonest labels, or the fitted mean action."""
    needed_trees: bool = False


_DETERMINISTIC = (
    "The logging policy is deterministic, or nearly so: the log never shows what another action "
    "would have brought in the same situation."
)
_TOO_RARE = (
    "Propensities are missing, and cannot be estimated: each action went to rows of a kind of its "
    "own, and there are too many actions to learn a rule for each."
)


def behaviour_of(
    steps: Steps, basis: StateBasis, inputs: Column, descriptions: Descriptions | None
) -> Behaviour:
    """Logged propensities are kept on every row that has one. `inputs` are what trees read."""
    episodes = steps.episodes
    logged, actions = episodes.propensity, episodes.spec.actions
    blank = np.ones(len(steps), bool) if logged is None else np.isnan(logged) & steps.known
    if logged is not None and not blank.any():
        free = steps.known
        if episodes.allowed is not None:
            free = free & (episodes.allowed.sum(axis=1) > 1)
        certain = actions.kind == "discrete" and (logged[free] >= CERTAIN).all()
        return Behaviour(np.nan_to_num(logged, nan=1.0), flaw=_DETERMINISTIC if certain else None)
    if descriptions is None:
        found = _estimated(steps, basis, inputs)
    else:
        found = _estimated_by_group(steps, basis, inputs, descriptions)
    if logged is None:
        return replace(found, blank=blank, fitted=found.propensity)
    if found.propensity is None:
        if blank.mean() > _FEW_BLANK:
            return found
        # Next to nothing rests on them: they get no weight, and the outcome's model speaks for them.
        return Behaviour(np.nan_to_num(logged, nan=1e100), True, blank=blank)
    filled = np.where(np.isnan(logged), found.propensity, logged)
    return replace(found, propensity=filled, blank=blank, fitted=found.propensity)


def _estimated(steps: Steps, basis: StateBasis, inputs: Column) -> Behaviour:
    actions = steps.episodes.spec.actions
    if isinstance(actions, CompositeActions):
        flaw = "Propensities are missing, and cannot be estimated for actions of mixed parts."
        return Behaviour(None, True, flaw)
    if any(feature.kind == "image" for feature in steps.episodes.spec.features):
        flaw = (
            "Propensities are missing, and the models see too little of an image to estimate them."
        )
        return Behaviour(None, True, flaw)
    rows = steps.fit_rows[:: 1 + len(steps.fit_rows) // _ROWS]
    if len(rows) < 2 * FOLDS:
        flaw = "Propensities are missing, and there are too few rows to estimate them."
        return Behaviour(None, True, flaw)
    fit = _fit_labels if isinstance(actions, DiscreteActions) else _fit_numbers
    return fit(steps, basis, inputs, rows)


def _estimated_by_group(
    steps: Steps, basis: StateBasis, inputs: Column, descriptions: Descriptions
) -> Behaviour:
    episodes, group = steps.episodes, descriptions.groups(steps.seed)
    grouped = episodes.replace(
        spec=episodes.spec.replace(actions=DiscreteActions(labels=tuple(range(group.max() + 1)))),
        action=group[episodes.action].astype(np.int32),
        allowed=None,
        after_allowed=None,
        action_table=None,
    )
    found = _estimated(replace(steps, episodes=grouped), basis, inputs)
    if found.chances is None or found.fit is None:
        return found
    propensity = rare_propensities(steps, descriptions, group, found.chances, inputs)
    if propensity is None:
        return Behaviour(None, True, _TOO_RARE)
    fit = found.fit | {"log_loss": float(-np.log(propensity).mean())}
    return replace(found, propensity=propensity, chances=None, fit=fit)


def _predictable(steps: Steps) -> Behaviour:
    """Estimated propensities would invent an overlap that the log does not have."""
    episodes = steps.episodes
    is_choice = isinstance(episodes.spec.actions, DiscreteActions) and np.ptp(episodes.action) > 0
    column = clearest_predictor(episodes) if is_choice else None
    flaw = (
        "No propensities were logged, and the action can be told from the rest of its row"
        + (f", above all from {column}" if column else "")
        + ". Either the logging policy is deterministic, so that the log never shows another action "
        "in the same situation, or a column gives the action away and needs --ignore."
    )
    return Behaviour(None, True, flaw)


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


def _fit_numbers(steps: Steps, basis: StateBasis, inputs: Column, rows: Column) -> Behaviour:
    """A fitted mean, and for each entry the density of what it leaves, whatever its shape."""
    residual, noise = action_noise(steps, basis)
    spread = np.nanstd(steps.episodes.action, axis=0)
    varying = np.flatnonzero(spread > 0)
    if not len(varying) or (noise < 0.05 * spread).any():
        return _predictable(steps)
    if residual.shape[1] == 1 and len(grown := tree_rows(steps, steps.known)):
        x, weight, fold = inputs[grown], steps.row_weight[grown], steps.fold[grown]
        mean = steps.episodes.action - residual
        target, linear = steps.episodes.action[grown, 0], mean[grown, 0]
        trees, share = boost(x, target, linear, weight, fold, 0.0, steps.seed)
        if trees is not None:
            mean = share * mean + trees.predict(inputs[: len(steps)], steps.fold)
            residual = steps.episodes.action - mean
    if _neighbours_agree(basis, rows, np.nan_to_num(residual[:, varying[0]])):
        return _predictable(steps)
    logs = np.zeros(len(steps))
    for entry in varying:
        present = ~np.isnan(residual[:, entry])
        logs[present] += np.log(_density(residual[present, entry]))
    density, mean = np.exp(np.maximum(logs, -600)), np.nan_to_num(steps.episodes.action - residual)
    return Behaviour(density, True, fit={"log_loss": float(-logs.mean())}, tendency=mean[:, :8])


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


def _fit_labels(steps: Steps, basis: StateBasis, inputs: Column, rows: Column) -> Behaviour:
    """Logistic regression and trees, stacked, then calibrated on held-out rows."""
    episodes = steps.episodes
    action, labels = episodes.action, episodes.spec.actions.size
    possible = np.broadcast_to(np.bincount(action, minlength=labels) > 0, (len(steps), labels))
    if episodes.allowed is not None:
        possible = (possible & episodes.allowed) | (action[:, None] == np.arange(labels))
    free = rows[possible[rows].sum(axis=1) > 1]
    if not len(free):
        return _predictable(steps)
    x, taken = basis.values[rows].astype(float), np.eye(labels)[action[rows]]
    curvature = float(taken.var(axis=0).sum() / possible.any(axis=0).sum()) + 1e-6
    penalties = curvature * np.maximum(_penalties(x, taken, basis.groups), 1.0)
    penalties[0] = 1e-3
    scores = np.zeros((len(steps), labels), np.float32)
    for fold in range(FOLDS):
        used, held_out = steps.fold[rows] != fold, np.flatnonzero(steps.fold == fold)
        counts = taken[used] * steps.row_weight[rows[used], None]
        solution = _logistic(x[used], counts, possible[rows[used]], penalties, curvature)
        scores[held_out] = basis.values[held_out] @ solution
    weight, tree_share = steps.row_weight[free], 0.0
    if (boosted := _tree_scores(steps, inputs, _chances(scores, possible), possible)) is not None:
        blends = [(1 - share) * scores + share * boosted for share in _TREE_SHARES]
        tried = (_calibrate(blend[free], possible[free], action[free], weight) for blend in blends)
        best = int(np.argmax([likelihood for likelihood, _, _ in tried]))
        scores, tree_share = blends[best], _TREE_SHARES[best]
    _, sharpness, uniform = _calibrate(scores[free], possible[free], action[free], weight)
    chances = _chances(scores, possible, sharpness, uniform)
    propensity = chances[np.arange(len(steps)), action].astype(float)
    likeliest = chances.max(axis=1)
    right = chances.argmax(axis=1) == action
    # A rule's mistakes lie on its borders. Exploration makes them where the model is sure too.
    sure = free[likeliest[free] >= np.median(likeliest[free])]
    if right[sure].mean() > 0.998 and right[free].mean() > 0.9:
        return _predictable(steps)
    if _neighbours_agree(basis, rows, right - likeliest):
        return _predictable(steps)
    rare = possible[free] & (chances[free] < 0.5 / labels)
    fit = {
        "log_loss": float(-np.log(propensity[free]).mean()),
        "temperature": 1 / sharpness,
        "uniform_share": uniform,
        "rare_actions_expected": float(chances[free][rare].sum()),
        "rare_actions_seen": float(rare[np.arange(len(free)), action[free]].sum()),
    }
    commonest = np.argsort(-chances.mean(axis=0), kind="stable")[: min(labels - 1, 4)]
    chances = chances.astype(np.float32)
    found = Behaviour(propensity, True, fit=fit, chances=chances, tendency=chances[:, commonest])
    return replace(found, needed_trees=tree_share > 0.5)


def _tree_scores(steps: Steps, inputs: Column, linear: Column, possible: Column) -> Column | None:
    """Log chances from boosted trees, if they add to the `linear` ones. Rare labels share a class."""
    rows = tree_rows(steps, steps.known & (possible.sum(axis=1) > 1))
    if not len(rows):
        return None
    action, weight = steps.episodes.action[rows], steps.row_weight[rows]
    order = np.argsort(-np.bincount(action, minlength=linear.shape[1]), kind="stable")
    group = np.minimum(np.argsort(order), _TREE_LABELS - 1)
    membership = np.eye(int(group.max()) + 1)[group]
    by_group = np.log(np.maximum(linear @ membership, 1e-30))
    screens = [screen(inputs[rows], weight * ((action == k) - linear[rows, k])) for k in order[:3]]
    foreseen = np.var(linear[rows], axis=0).sum() > 0.002
    if not foreseen and not any(found.explained for found in screens):
        return None  # As in a plain randomised trial.

    def fit(x: Column, held_out: Column) -> AdditiveModel:
        classes, seed = membership.shape[1], steps.seed
        return fit_classifier(
            x, group[action], classes, weight, held_out=held_out, seed=seed, **SETTINGS
        )

    pairs = tuple(dict.fromkeys(pair for found in screens for pair in found.pairs))
    x, first = with_products(inputs[rows], pairs), steps.fold[rows] == 0
    trial, own, taken = fit(x, first), by_group[rows[first]], membership[action[first]]
    before, after = (
        weight[first] @ (taken * log_softmax(scores, axis=1)).sum(axis=1)
        for scores in (own, (own + trial.predict(x[first])) / 2)
    )
    trees = cross_fit(fit, trial, x, steps.fold[rows], pairs) if after > before else None
    if trees is None:
        return None
    change = trees.predict(inputs[: len(steps)], steps.fold) - by_group
    return np.asarray(np.log(np.maximum(linear, 1e-30)) + change[:, group], np.float32)


def _chances(scores: Column, possible: Column, sharpness: float = 1, uniform: float = 0) -> Column:
    scores = np.where(possible, scores * sharpness, -np.inf)
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    even = possible / possible.sum(axis=1, keepdims=True)
    return np.asarray((1 - uniform) * odds / odds.sum(axis=1, keepdims=True) + uniform * even)


def _logistic(
    x: Column, taken: Column, possible: Column, penalties: Column, curvature: float
) -> Column:
    """`taken` holds each row's weight under the label that it took, and 0 under others."""
    from scipy.optimize import minimize

    # In these coordinates the loss is nearly round, so a few iterations are enough.
    whiten = np.linalg.inv(np.linalg.cholesky(curvature * x.T @ x + np.diag(penalties))).T
    shape, weight = (x.shape[1], taken.shape[1]), taken.sum(axis=1)

    def loss(flat: Column) -> tuple[float, Column]:
        solution = whiten @ flat.reshape(shape)
        chances = _chances(x @ solution, possible)
        pull = penalties[:, None] * solution
        value = -weight @ np.log((chances * taken).sum(axis=1) / weight + 1e-300)
        slope = x.T @ (chances * weight[:, None] - taken) + pull
        return float(value + (pull * solution).sum() / 2), (whiten.T @ slope).ravel()

    options = {"maxiter": 25, "ftol": 1e-5}
    found = minimize(loss, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(whiten @ found.x.reshape(shape))


def _calibrate(
    scores: Column, possible: Column, action: Column, weight: Column
) -> tuple[float, float, float]:
    """The highest log-likelihood of held-out actions, and the sharpness and uniform share it takes."""
    even, uniforms = 1 / possible.sum(axis=1), np.append(np.geomspace(1e-3, 0.9, 40), 1e-4)
    best = (-np.inf, 1.0, 1e-4)
    for sharpness in 1.15 ** np.array([-8, -4, -2, -1, 0, 1, 2, 3, 5, 8, 12, 16]):
        own = _chances(scores, possible, sharpness)[np.arange(len(action)), action]
        fits = np.log(np.outer(1 - uniforms, own) + np.outer(uniforms, even)) @ weight
        best = max(best, (float(fits.max()), float(sharpness), float(uniforms[fits.argmax()])))
    return best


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
