"""The matrix of scores, and the terms that are summed from it."""

import numpy as np
import pytest

import backtrail as bt
from backtrail.evaluation.design import Design
from backtrail.evaluation.scores import ScoreMatrix
from backtrail.evaluation.study import Study
from backtrail.evaluation.terms import Terms
from tests.evaluation.logs import a_then_b, bandit, holds, two_rooms


def noisy(x, a, rng):
    return 2 * x + a + rng.normal(size=len(x))


def test_scores_by_hand():
    table = np.array([[1.0, 2.0], [3.0, 5.0]])
    scores = ScoreMatrix(
        table.__getitem__,
        2,
        np.array([0, 1]),
        np.array([2.0, 4]),
        np.array([4.0, 2]),
        np.array([1.0, 3]),
    )
    assert scores.block().tolist() == [[5, 2], [3, 3]]
    assert scores.means().tolist() == [3.5, 2.75]
    assert scores.shrunk(4).importance == pytest.approx([0.8, 1])
    assert scores.shrunk(1e-9).block() == pytest.approx(table)


def test_the_verdict_is_a_sum_over_the_matrix():
    log = bandit(1000, noisy, chances=(0.3, 0.7))
    study = Study.of(bt.read(log), gamma=0.99)
    gains = study.scores().block()[:, 0] - log["reward"]
    assert study.gains("always:a").values == pytest.approx(gains)
    assert bt.evaluate("always:a", bt.read(log)).difference.estimate == pytest.approx(gains.mean())


def test_a_users_predictions_owe_next_to_nothing_to_their_own_rewards():
    log = bandit(600, noisy) | {"episode": np.arange(600) // 3, "time": np.arange(600) % 3}
    study = Study.of(bt.read(log), gamma=0)
    fold = study.steps.fold
    assert (fold.reshape(-1, 3) == fold[::3, None]).all()
    reward = study.episodes.reward
    before, after = (study.scores(reward + shift * (fold == 0)).predicted() for shift in (0, 2))
    assert np.abs(after - before)[fold == 0].mean() < 0.05  # Only the penalties are shared.
    assert (after - before)[fold != 0].mean() == pytest.approx(0.5, abs=0.1)


def test_trees_find_what_the_basis_misses():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 3000))
    log = bandit(3000, lambda _, a, rng: a + 3 * np.sign(x[3] * x[8]) + rng.normal(size=len(a)))
    study = Study.of(bt.read(log | {f"x{i}": column for i, column in enumerate(x)}), gamma=0)
    linear, boosted = (study.scores(boost=boost).block()[:, 0].var() for boost in (False, True))
    assert boosted == pytest.approx(9 + 2, rel=0.1)  # The users' own spread, and twice the noise.
    assert linear > boosted + 2


def test_terms_over_episodes_give_each_segment_its_gain():
    study = Study.of(bt.read(two_rooms(400)), gamma=0.5)
    gains = study.gains(a_then_b, "always:b")
    assert gains.values == pytest.approx(np.ones(400), abs=0.05)
    assert holds(study.gains(a_then_b).mean(np.arange(400) < 200), 2.5)


def test_errors_of_terms_are_by_user():
    values, user = np.array([1.0, 3, 5, 7]), np.array([9, 4, 9, 4])
    terms = Terms(values, np.array([1.0, 1, 3, 1]), user, np.arange(4), {})
    assert terms.estimate().value == pytest.approx(26 / 6)
    assert terms.estimate().error == pytest.approx(2 * (10 - 2 * 26 / 6) / 6)


@pytest.mark.parametrize("labels", [True, False])
def test_sums_of_products_equal_those_of_the_whole_design(labels):
    rng = np.random.default_rng(0)
    states, weight, other = rng.normal(size=(50, 4)), rng.random(50), rng.normal(size=(50, 3))
    actions = np.eye(3)[rng.integers(3, size=50)] if labels else rng.normal(size=(50, 3))
    whole = np.hstack([states, *(states[:, :2] * column[:, None] for column in actions.T)])
    design = Design(states, actions, 2)
    assert design.gram(weight) == pytest.approx(whole.T * weight @ whole)
    assert design.cross(weight, other.__getitem__, 3) == pytest.approx(whole.T * weight @ other)
    assert design.sums(weight) == pytest.approx(weight @ whole)
