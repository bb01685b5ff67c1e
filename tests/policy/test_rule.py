import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from backtrail.episodes import End
from backtrail.policy import Component, Subpolicy, mix
from backtrail.policy.history import in_blocks
from backtrail.policy.network import Network
from backtrail.spec import (
    CompositeActions,
    ContinuousActions,
    DiscreteActions,
    LogError,
    OptionError,
    PolicyError,
)
from tests.builders import make_episodes
from tests.policy.examples import ENCODERS, LABELS, PRICES, fixed_policy, make_coding, make_config


def over_episodes(subpolicy, episodes):
    ((_, distribution),) = in_blocks(subpolicy, episodes)
    return distribution


def distribution(policy, rows=1, allowed=None):
    mask = None if allowed is None else np.tile(allowed, (rows, 1))
    return policy.subpolicy_for().distribution(
        {"numbers": np.zeros((rows, 1), np.float32)}, {}, mask
    )[0]


def test_act_probabilities():
    policy = fixed_policy([2, 1, 0], explore=0.3)
    answers = [policy.act({"x": 0.0}, seed=seed) for seed in range(10_000)]
    assert {(a["offer"], round(a["propensity"], 12)) for a in answers} == {
        ("a", 0.8),
        ("b", 0.1),
        ("c", 0.1),
    }
    assert abs(Counter(answer["offer"] for answer in answers)["a"] - 8000) <= 160
    greedy = policy.with_rule(explore=0).act([{"x": 0.0}] * 50)
    assert {(answer["offer"], answer["propensity"]) for answer in greedy} == {("a", 1.0)}


def test_unseeded_calls_do_not_repeat_one_draw():
    policy = fixed_policy([2, 1, 0], explore=1.0)
    assert {policy.act({"x": 0.0})["offer"] for _ in range(200)} == {"a", "b", "c"}


def test_mask_bootstrap_when_acting():
    answer = fixed_policy([2, 100, 6]).act({"x": 0, "allowed": ["a", "c"]}, probabilities=True)
    assert (answer["offer"], answer["p_b"], answer["p_c"]) == ("c", 0, 1)


def test_sampling_and_exploring_stay_among_the_allowed_actions():
    policy = fixed_policy(np.log([1, 1000, 3]), sample=True, explore=0.2)
    found = distribution(policy, 2000, [True, False, True])
    assert found.probabilities[0] == pytest.approx([0.8 / 4 + 0.1, 0, 0.8 * 3 / 4 + 0.1])
    assert set(found.draw(np.random.default_rng(0))[0]) == {0, 2}


def test_a_row_that_allows_nothing_is_refused():
    with pytest.raises(LogError, match="Row 1 allows none"):
        distribution(fixed_policy([1, 2, 3]), allowed=[False] * 3)


def test_a_mixture_is_the_weighted_sum_of_its_policies():
    cautious, bold = fixed_policy([1, 0, 0], explore=0.3), fixed_policy([0, 0, 1])
    mixed = mix([(0.5, cautious), (0.5, bold), (0.0, bold)])
    assert distribution(mixed).probabilities[0] == pytest.approx([0.4, 0.05, 0.55])
    assert len(mixed.subpolicy_for().components) == 2


def test_impossible_rules_are_refused():
    policy = fixed_policy([1, 0, 0])
    with pytest.raises(OptionError, match=r"0\.\.1"):
        policy.with_rule(explore=1.5)
    with pytest.raises(OptionError, match="sum to 1"):
        mix([(0.5, policy), (0.6, policy)])
    with pytest.raises(PolicyError, match="alike"):
        mix([(0.5, policy), (0.5, fixed_policy([0.1], PRICES))])


def test_a_greedy_continuous_action_is_in_the_logs_units_and_has_no_propensity():
    answer = fixed_policy([0.5], PRICES).act({"x": 0})
    assert answer["offer"] == pytest.approx(450)
    assert answer["propensity"] is None


@pytest.mark.parametrize(
    ("rule", "deviation"), [({"explore": 0.4}, 40), ({"explore": 0.4, "sample": True}, 50)]
)
def test_noise_is_a_normal_cut_at_the_bounds_with_its_true_density(rule, deviation):
    policy = fixed_policy([0.5], PRICES, log_std=math.log(0.3), **rule)
    action, density = distribution(policy, 4000).draw(np.random.default_rng(0))
    exact = stats.truncnorm(-150 / deviation, 50 / deviation, 450, deviation)
    assert density == pytest.approx(exact.pdf(action[:, 0]), rel=1e-4)
    assert stats.kstest(action[:, 0], exact.cdf).pvalue > 0.01
    assert distribution(policy).propensity_of(np.array([[501.0]])) == 0


def test_the_density_of_a_mixture_integrates_to_one_and_ignores_a_constant_entry():
    actions = ContinuousActions(low=(300.0, 7.0), high=(500.0, 7.0))
    parts = [
        (0.3, fixed_policy([0.9, 0], actions)),
        (0.7, fixed_policy([-0.5, 0], actions, sample=True)),
    ]
    found = distribution(mix(parts).with_rule(explore=0.1), 2000)
    grid = np.stack([np.linspace(300.05, 499.95, 2000), np.full(2000, 7)], axis=1)
    assert found.propensity_of(grid).sum() * 0.1 == pytest.approx(1, abs=1e-4)
    assert set(found.draw(np.random.default_rng(0))[0][:, 1]) == {7}


def test_a_composite_action_multiplies_the_chances_of_its_parts():
    actions = CompositeActions(spaces=(LABELS, PRICES), parts=("kind", "price"))
    policy = fixed_policy([0.0], actions, explore=0.3)
    answers = policy.act([{"x": 0}] * 60, seed=0)
    noise = stats.truncnorm(-100 / 30, 100 / 30, 400, 30)
    assert {answer["kind"] for answer in answers} == {"a", "b", "c"}
    for answer in answers:
        chance = 0.8 if answer["kind"] == "a" else 0.1
        assert answer["propensity"] == pytest.approx(chance * noise.pdf(answer["price"]))


def test_new_action_has_probability_zero():
    policy = fixed_policy([0, 1], DiscreteActions(labels=(5, 1)), explore=0.2)
    # The log numbers its labels 0 and 1. The policy has never met 0, and has 1 in second place.
    episodes = make_episodes([1, 1], action=[0, 1], allowed=np.array([[True, True], [False, True]]))
    found = over_episodes(policy.subpolicy_for(), episodes)
    assert found.probabilities.tolist() == [[0, 1], [0, 1]]
    assert found.propensity_of(np.array([2, 1])).tolist() == [0, 1]


@pytest.mark.parametrize("encoder", ["stack", "gru"])
def test_a_final_observation_is_decided_as_one_more_row_would_be(encoder):
    template, _, views = ENCODERS[encoder]
    coding = make_coding(actions=DiscreteActions(labels=(0, 1)))
    config = make_config(coding, template, **views)
    subpolicy = Subpolicy(coding, (Component(Network(config.build()), sample=True),))
    cut = make_episodes(
        [2, 3], x=[1, 2, 4, 5, 6], action=[1, 0, 0, 1, 1], reward=[1, 2, 3, 4, 5],
        ends=[End.TRUNCATED] * 2, final={0: 3, 1: 7},
    )  # fmt: skip
    longer = make_episodes(
        [3, 4], x=range(1, 8), action=[1, 0, 0, 0, 1, 1, 0], reward=[1, 2, 0, 3, 4, 5, 0]
    )
    expected = over_episodes(subpolicy, longer).probabilities[[0, 1, 3, 4, 5, 2, 6]]
    np.testing.assert_allclose(over_episodes(subpolicy, cut).probabilities, expected, atol=1e-6)
    assert len(np.unique(expected[:, 0])) == 7
