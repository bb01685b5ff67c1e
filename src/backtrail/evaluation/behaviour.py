"""The logging policy: its propensities as logged, or else fitted and calibrated."""

from dataclasses import dataclass, field, replace

import numpy as np

from backtrail.episodes import Column
from backtrail.evaluation.basis import Group, StateBasis
from backtrail.evaluation.causes import clearest_predictor
from backtrail.evaluation.descriptions import Descriptions
from backtrail.evaluation.multinomial import calibrate, chances_of, fit_logistic, tree_scores
from backtrail.evaluation.rare_propensities import rare_propensities
from backtrail.evaluation.ridge import chosen_penalties
from backtrail.evaluation.steps import FOLDS, Steps
from backtrail.evaluation.trees import boost, tree_rows
from backtrail.policy.distribution import Layout
from backtrail.spec import CompositeActions, DiscreteActions

_ROWS = 25_000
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
        solution = fit_logistic(x[used], counts, possible[rows[used]], penalties, curvature)
        scores[held_out] = basis.values[held_out] @ solution
    weight, tree_share = steps.row_weight[free], 0.0
    if (boosted := tree_scores(steps, inputs, chances_of(scores, possible), possible)) is not None:
        blends = [(1 - share) * scores + share * boosted for share in _TREE_SHARES]
        tried = (calibrate(blend[free], possible[free], action[free], weight) for blend in blends)
        best = int(np.argmax([likelihood for likelihood, _, _ in tried]))
        scores, tree_share = blends[best], _TREE_SHARES[best]
    _, sharpness, uniform = calibrate(scores[free], possible[free], action[free], weight)
    chances = chances_of(scores, possible, sharpness, uniform)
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
