"""Ridge, boosted trees and the model of plain arrays that holds them."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from backtrail.regression import (
    AdditiveModel,
    Columns,
    Forest,
    Interactions,
    Lookup,
    Taken,
    design,
    fit_boosting,
    fit_classifier,
    fit_random_effects,
    fit_ridge,
    fit_sparse,
    fit_two_towers,
    indicators,
    shrunk_effects,
    stacking_weights,
    weighted_sum,
)
from backtrail.regression.boosting import from_scikit_learn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def stump(column, threshold, low, high):
    arrays = {
        "roots": np.array([0]),
        "column": np.array([column, 0, 0]),
        "threshold": np.array([threshold, 0, 0], np.float32),
        "left": np.array([1, 1, 2]),
        "right": np.array([2, 1, 2]),
        "value": np.array([[0.0], [low], [high]]),
        "loadings": np.array([[1.0]]),
    }
    return Forest(**arrays)


def test_a_model_adds_its_intercept_line_and_trees():
    lookup = Lookup(0, np.array([0, 0, 5], np.float32))
    model = AdditiveModel(
        np.array([1.0]), np.array([[2.0], [1.0]]), (stump(0, 0.5, 10, 20),), (lookup,)
    )
    numbers, categories = np.array([[0.5], [1.0], [0.0]]), np.array([[2], [1], [9]])
    # 1 + 1 + 5 + 10; 1 + 2 + 0 + 20; and a level added since counts as unknown: 1 + 0 + 0 + 10.
    assert model(numbers, categories).tolist() == [[17], [23], [11]]
    assert AdditiveModel.from_arrays(model.to_arrays())(numbers, categories).tolist() == [
        [17],
        [23],
        [11],
    ]


def test_a_weighted_sum_keeps_each_model_on_its_own_lookups():
    first, second = (Lookup(0, np.array(table, np.float32)) for table in ([0, 1], [3, 0]))
    line = AdditiveModel(np.array([1.0]), np.array([[0.0], [4.0]]), (), (first,))
    tree = AdditiveModel(np.zeros(1), np.zeros((2, 1)), (stump(1, 1, 10, 20),), (second,))
    total = weighted_sum([(0.5, line), (2, tree)])
    assert total(np.zeros((2, 1)), np.array([[0], [1]])).tolist() == [[0.5 + 40], [2.5 + 20]]


def test_unused_lookups_are_dropped():
    categories = np.repeat([2, 3, 4], 5)[:, None]
    lookups = indicators(categories)
    fitted = AdditiveModel(np.zeros(1), np.zeros((4, 1)), (stump(3, 0.5, 0, 7),))
    model = fitted.reading(lookups)
    assert len(model.lookups) == 1
    assert model(np.zeros((15, 1)), categories)[:, 0].tolist() == [0] * 10 + [7] * 5
    assert design(np.zeros((15, 1)), categories, lookups).sum(axis=0).tolist() == [0, 5, 5, 5]


@pytest.mark.parametrize(
    "damage",
    [
        {"left": np.array([0, 1, 2])},
        {"right": np.array([7, 1, 2])},
        {"right": np.array([1, 1, 2])},
        {"roots": np.array([-1])},
        {"threshold": np.zeros(2)},
        {"column": np.array([5, 0, 0])},
    ],
)
def test_damaged_trees_are_refused(damage):
    with pytest.raises(ValueError, match="forest"):
        AdditiveModel(np.zeros(1), np.zeros((1, 1)), (replace(stump(0, 0, 0, 1), **damage),))


@pytest.mark.parametrize("shape", [(200, 5), (20, 50)])
def test_ridge_with_a_given_penalty_equals_scikit_learns(shape):
    x, y = normal(*shape).astype(float), normal(shape[0], 2, seed=1).astype(float)
    weights = np.linspace(0.5, 1.5, len(x))
    theirs = Ridge(alpha=3).fit(x, y, sample_weight=weights)
    assert fit_ridge(x, y, weights, penalty=3).predict(x) == pytest.approx(theirs.predict(x))


def test_ridge_keeps_a_signal_and_shrinks_noise_away():
    x = normal(2000, 20)
    y = normal(2000, 2, seed=1) + np.outer(x.sum(axis=1), [1, 0])
    linear = fit_ridge(x, y).linear
    assert linear[:, 0] == pytest.approx(1, abs=0.1)
    assert np.abs(linear[:, 1]).max() < 0.02  # Least squares has errors of 0.022 each.


def test_copied_trees_predict_what_scikit_learn_does():
    x = np.round(normal(600, 4), 1)
    y = x[:, 0] * x[:, 1] + normal(600, seed=1)
    with threadpool_limits(1):
        regressor = HistGradientBoostingRegressor(max_iter=10).fit(x, y)
        classifier = HistGradientBoostingClassifier(max_iter=5).fit(x, np.digitize(y, [-1, 1]))
        new = np.concatenate([x, np.round(normal(600, 4, seed=2), 2)])
        values, chances = regressor.predict(new), classifier.predict_proba(new)
    assert from_scikit_learn(regressor, 10).predict(new)[:, 0] == pytest.approx(values)
    assert softmax(from_scikit_learn(classifier, 5).predict(new), 1) == pytest.approx(chances)


def test_boosting_finds_a_step_and_stops_early_on_noise():
    x, noise = normal(3000, 5), normal(3000, seed=1)
    step = 100.0 * (x[:, 0] > 0)
    assert np.abs(fit_boosting(x, step + 50 * noise).predict(x)[:, 0] - step).mean() < 10
    assert fit_boosting(x, noise).predict(x).std() < 0.1


def test_a_classifier_gives_chances_for_every_class():
    x = normal(3000, 3)
    chance = np.where(x[:, 0] > 0, 0.9, 0.2)
    labels = 2 * (np.random.default_rng(1).random(3000) < chance)
    found = softmax(fit_classifier(x, labels, 3).predict(x), axis=1)
    assert np.abs(found[:, 2] - chance).mean() < 0.05
    assert found[:, 1].max() < 0.001


def test_stacking_weights_lie_on_the_simplex():
    y = normal(50).astype(float)
    assert stacking_weights(np.stack([y + 1, y - 3], 1), y) == pytest.approx([0.75, 0.25])
    assert stacking_weights(np.stack([y + 1, y + 3], 1), y) == pytest.approx([1, 0])


def test_a_sparse_fit_finds_two_columns_among_many_and_nothing_in_noise():
    x = normal(200, 300)
    y = normal(200, 2, seed=1) + np.outer(x[:, 3] - 2 * x[:, 7], [1, 0])
    linear = fit_sparse(x, y).linear
    assert linear[[3, 7], 0] == pytest.approx([1, -2], abs=0.2)
    assert np.abs(np.delete(linear, [3, 7], axis=0)).max() < 0.1


def test_random_effects_are_shrunk_by_their_reliability():
    """Effects of variance 1, seen through the mean of four draws of variance 4, keep a half."""
    rng, codes, one = np.random.default_rng(0), np.repeat(np.arange(5000), 4), np.ones(20_000)
    y = rng.normal(size=5000)[codes] + 2 * rng.normal(size=20_000)
    kept = shrunk_effects(codes, 5000, one, y, one) / y.reshape(-1, 4).mean(axis=1)
    assert np.median(kept) == pytest.approx(0.5, abs=0.03)
    assert fit_random_effects(codes, 5000, lambda _: one, 1, rng.permutation(y), one) == {}


def test_two_towers_learn_what_no_pair_of_columns_shows():
    rng, action = np.random.default_rng(0), np.arange(6000) % 300
    x, z = (rng.normal(size=(n, 3)).astype(np.float32) for n in (6000, 300))
    y = np.sign(x[:, 0] * x[:, 1]) * z[action, 0]
    taken, held_out = Taken.of(action, np.ones(6000), x, z), action % 3 == 0
    of_rows, of_actions = fit_two_towers(x, z, y, taken.among(~held_out), taken.among(held_out), 0)
    assert np.var((of_rows(x) * of_actions(z)[action]).sum(axis=1) - y) < 0.25


@pytest.mark.parametrize("solve", [Interactions.ridge, Interactions.low_rank, Interactions.boosted])
def test_interactions_are_found_though_the_logger_follows_the_row(solve):
    """High rows get high actions, so part of the effect is in what is usual for the row."""
    rng, z = np.random.default_rng(0), np.linspace(-1.7, 1.7, 200, dtype=np.float32)[:, None]
    x = rng.choice(np.float32([-1, 1]), (5000, 1))
    action = rng.integers(140, size=5000) + 60 * (x[:, 0] > 0)
    y = 2 * x[:, 0] * z[action, 0] + 0.1 * rng.normal(size=5000)
    rows, actions = (
        Columns(each, np.zeros(1, int), np.zeros(1, int), np.ones(1)) for each in (x, z)
    )
    taken = Taken.of(action, np.ones(5000), x, z)
    found = solve(Interactions(rows, actions, y - y.mean(), taken.weight), taken)
    assert found.item() == pytest.approx(2, abs=0.15)
