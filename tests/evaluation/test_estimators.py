"""The formulas, against arithmetic done by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.episodes import End
from backtrail.evaluation.estimators import Values, Weights, doubly_robust_terms, weighted_estimates
from backtrail.evaluation.intervals import Resampler, effective_size
from backtrail.evaluation.ridge import unroll
from backtrail.evaluation.steps import Steps, fading_sums
from tests.builders import make_episodes


def reward(steps):
    return np.where(steps.known, steps.episodes.reward, 0.0)


def estimates(steps, ratio, values=None):
    weights = Weights(steps, np.asarray(ratio, float))
    return weighted_estimates(
        weights, values or Values.zero(steps, reward(steps)), Resampler(steps)
    )


def test_is_weights():
    ratio = np.array([0.75, 0.25, 0.75, 0.25]) / [0.5, 0.5, 0.25, 0.25]
    steps = Steps.of(make_episodes([1] * 4, reward=[1, 0, 2, 4]), 0.5)
    stub = Values(steps, reward(steps), q=np.array([1.0, 2, 1, 2]), v=np.full(4, 1.25))
    found = estimates(steps, ratio, stub)
    assert Weights(steps, ratio).running == pytest.approx([1.5, 0.5, 3, 1])
    assert found["importance_sampling"].value == pytest.approx(2.875)
    assert found["self_normalised"].value == pytest.approx(1.9167, abs=5e-5)
    assert found["doubly_robust"].value == pytest.approx(2.25)
    assert effective_size(ratio) == pytest.approx(2.88)


def test_is_weights_normalisers_are_recomputed_in_each_resample():
    steps = Steps.of(make_episodes([1] * 4, reward=[3] * 4), 0.5)
    interval = estimates(steps, [1.5, 0.5, 3, 1])["self_normalised"].spread().interval()
    assert (interval.low, interval.estimate, interval.high) == pytest.approx((3, 3, 3))


def test_ragged_episodes():
    steps = Steps.of(make_episodes([1, 3], reward=[2, 1, 2, 8]), 0.5)
    found = {name: e.value for name, e in estimates(steps, [2, 0.5, 2, 3]).items()}
    assert estimates(steps, [1] * 4)["importance_sampling"].value == pytest.approx(3)
    assert found["importance_sampling"] == pytest.approx(8)
    assert found["self_normalised"] == pytest.approx(3.2)
    assert found["per_decision"] == pytest.approx(5.75)
    assert found["per_decision_self_normalised"] == pytest.approx(10 / 3)


def test_doubly_robust_estimators_on_ragged_episodes():
    steps = Steps.of(make_episodes([1, 3], reward=[2, 1, 2, 8]), 0.5)
    ratio = np.array([2, 0.5, 2, 3])
    values = Values(steps, reward(steps), q=np.ones(4), v=np.full(4, 2.0))
    found = estimates(steps, ratio, values)
    # The residuals are 1; 1, 2, 7, and the running weights 2; 0.5, 1, 3.
    assert found["doubly_robust"].value == pytest.approx(2 + (2 + 0.5 + 1 + 5.25) / 2)
    assert found["weighted_doubly_robust"].value == pytest.approx(2 + 1 + 1 / 3 + 5.25 / 5)
    occupancy = np.array([1, 1, 0.5, 0.25])
    assert doubly_robust_terms(occupancy * ratio, values) == pytest.approx([4, 2 + 0.5 + 2 + 5.25])


@pytest.mark.parametrize(
    ("ends", "final", "value"),
    [([End.TERMINATED], None, 3), ([End.TRUNCATED], {0: 9}, 4.25), ([End.OPEN], None, 4.5)],
)
def test_every_estimator_adds_the_fitted_value_of_the_last_known_state(ends, final, value):
    steps = Steps.of(make_episodes([3], reward=[1, 2, 4], ends=ends, final=final), 0.5)
    values = Values(steps, reward(steps), q=np.full(3, 10.0), v=np.full(3 + bool(final), 10.0))
    found = estimates(steps, [1, 1, 1], values)
    assert len(found) == 6
    assert [estimate.value for estimate in found.values()] == pytest.approx([value] * 6)


def test_a_horizon_counts_only_the_first_steps():
    steps = Steps.of(make_episodes([3, 2], reward=[1, 2, 4, 3, 6], ends=[0, End.OPEN]), 0.5, 2)
    assert not steps.cut
    assert estimates(steps, [1] * 5)["per_decision"].value == pytest.approx((2 + 6) / 2)


def test_logged_discounts_and_elapsed_time_set_the_reach():
    episodes = make_episodes([3], discount=np.array([0.8, 1, 1]), elapsed=np.array([1.0, 2, 1]))
    assert Steps.of(episodes, 0.5).reach == pytest.approx([1, 0.4, 0.1])


def test_endings_count_for_less_where_cuts_lose_rows_that_go_on():
    # At the first step one episode ends, and one of the two that go on is lost.
    steps = Steps.of(make_episodes([1, 1, 2], ends=[0, End.OPEN, 0]), 0.5)
    assert steps.balance == pytest.approx([0.5, 0, 1, 1])
    assert steps.stand_in == pytest.approx([1, 0, 2, 2])


def test_a_user_with_several_episodes_is_resampled_as_one():
    rewards = np.repeat([0.0, 1.0] * 10, 9)
    apart = make_episodes([1] * 180, reward=rewards)
    together = apart.replace(key_hash=np.repeat(apart.key_hash[:20], 9))
    for episodes, error in [(apart, 0.5 / np.sqrt(179)), (together, 0.5 / np.sqrt(19))]:
        found = estimates(Steps.of(episodes, 1), np.ones(180))
        assert found["importance_sampling"].error == pytest.approx(error)
        assert found["self_normalised"].error == pytest.approx(error, rel=0.1)


@given(st.lists(st.lists(st.sampled_from([0, 0.5, 1, 4]), min_size=1, max_size=4), min_size=1))
def test_per_step_normalising_matches_a_padded_table(ratios):
    lengths = list(map(len, ratios))
    rewards = np.arange(1.0, sum(lengths) + 1)
    steps = Steps.of(make_episodes(lengths, reward=rewards), 0.5)
    weights = np.cumprod([row + [1] * (4 - len(row)) for row in ratios], axis=1)
    table = np.zeros(weights.shape)
    table[steps.episodes.episode_of_row, steps.episodes.step] = rewards
    found = estimates(steps, np.concatenate(ratios))
    terms = weights * table * 0.5 ** np.arange(4)
    assert found["per_decision"].value == pytest.approx(terms.sum() / len(ratios))
    if weights[:, -1].any():
        expected = (terms.sum(axis=0) / weights.sum(axis=0)).sum()
        assert found["per_decision_self_normalised"].value == pytest.approx(expected)
    else:
        assert "self_normalised" not in found


def test_fading_sums_stay_within_their_episode():
    steps = Steps.of(make_episodes([3, 2], ends=[0, End.TRUNCATED], final={1: 0}), 1)
    sums = fading_sums(steps.episodes, np.array([[8.0], [2], [100], [4], [1]]), 0.5)
    assert sums[:, 0] == pytest.approx([0, 8, 6, 0, 4, 3])


@pytest.mark.parametrize(("steps", "total"), [(0, 0), (1, 1), (3, 1.75), (6, 63 / 32), (None, 2)])
def test_unrolling_sums_a_geometric_series(steps, total):
    assert unroll(np.array([[2.0]]), np.array([[1.0]]), np.array([2.0]), steps) == pytest.approx(
        total
    )
