"""Policies from other logs in environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import backtrail as bt
from backtrail.rollouts import rollout
from backtrail.rollouts.actions import ActionEntries
from backtrail.rollouts.matching import ActionMatch, match_features
from backtrail.rollouts.observations import ObservationColumns
from backtrail.spec import (
    BacktrailWarning,
    ContinuousActions,
    DiscreteActions,
    Feature,
    OptionError,
    PolicyError,
)
from tests.policy.examples import fixed_policy
from tests.rollouts.environments import Count, Echo

ONE = spaces.Box(0, 1, (1,))
UNIT = ContinuousActions(low=(-1.0,), high=(1.0,))


def matched(features, space, observation):
    layout = ObservationColumns(space)
    columns = match_features(features, layout)(layout.columns([layout.parts(observation)]))
    return {name: column[0].tolist() for name, column in columns.items()}


def numbers(*names):
    return [Feature(name=name, kind="number") for name in names]


def test_features_are_matched_by_name_before_position():
    space = spaces.Dict(a=spaces.Box(0, 9, ()), b=spaces.Box(0, 9, ()))
    assert matched(numbers("b", "observations.a"), space, {"a": 1, "b": 2}) == {
        "b": 2,
        "observations.a": 1,
    }
    assert matched(numbers("y", "x"), space, {"a": 1, "b": 2}) == {"y": 1, "x": 2}


def test_numbered_columns_go_by_their_numbers():
    names = sorted(f"s_{number}" for number in range(12))
    found = matched(numbers(*names), spaces.Box(0, 99, (12,)), np.arange(12))
    assert found == {f"s_{number}": number for number in range(12)}


def test_a_flat_vector_takes_discrete_parts_one_hot():
    space = spaces.Dict(cell=spaces.Discrete(3), speed=spaces.Box(0, 9, (1,)))
    flat = [Feature(name="obs", kind="vector", shape=(4,))]
    assert matched(flat, space, {"cell": 1, "speed": [7]}) == {"obs": [0, 1, 0, 7]}


def test_a_policy_that_does_not_fit_is_refused():
    with pytest.raises(PolicyError, match=r"takes 1 values \(x\).* have 4 \(obs\[4\]\)"):
        rollout(fixed_policy([0, 1, 2]), "CartPole-v1")
    with pytest.raises(PolicyError, match="action_labels"):
        rollout(fixed_policy([0, 1, 2]), Count())
    with pytest.raises(PolicyError, match="run from 0 to 2"):
        rollout(fixed_policy([0, 1, 2], DiscreteActions(labels=(0, 1, 2))), Count())
    with pytest.raises(PolicyError, match="continuous"):
        rollout(fixed_policy([0.5], UNIT), Count())
    with pytest.raises(OptionError, match="--rescale"):
        rollout(fixed_policy([0, 1, 2], DiscreteActions(labels=(5, 6, 7))), Count(), rescale=True)


def test_labels_masks_and_exploration():
    # The favourite, 5, is forbidden at the first step and allowed at the second.
    policy = fixed_policy([1, 2, 0], DiscreteActions(labels=("7", "5", "6")))
    greedy = rollout(policy, Count(2, masked="info"), episodes=1).logs().load()
    assert [greedy.spec.actions.labels[action] for action in greedy.action] == [7, 5]
    assert greedy.propensity.tolist() == [1, 1]

    options = {"length": 1, "masked": "info"}
    episodes = rollout(policy, Count, env_options=options, episodes=1000, explore=0.4).logs().load()
    assert episodes.propensity == pytest.approx(np.where(episodes.action == 2, 0.8, 0.2))
    assert np.bincount(episodes.action) == pytest.approx([0, 200, 800], abs=40)


def test_rescale_maps_onto_the_bounds_and_divides_the_density():
    policy, env = fixed_policy([0.5], UNIT), Echo(ONE, spaces.Box(10, 30, (1,)))
    episodes = rollout(policy, env, episodes=1, rescale=True).logs().load()
    assert np.ravel(env.actions) == pytest.approx(25)
    assert episodes.action == pytest.approx(25)
    assert episodes.propensity is None

    noisy = rollout(policy, env, episodes=2, rescale=True, explore=0.1).logs().load()
    normal = np.exp(-0.5 * (noisy.action[:, 0] - 25) ** 2) / np.sqrt(2 * np.pi)
    assert noisy.propensity == pytest.approx(normal, rel=1e-3)

    with pytest.warns(BacktrailWarning, match="--rescale"):
        assert rollout(policy, env, episodes=1).logs().load().action == pytest.approx(10)


def test_an_environment_names_its_actions():
    plan = Feature(name="plan", kind="category", categories=("basic",))
    policy = fixed_policy([0, 1], DiscreteActions(labels=("discount", "tips")), (plan,))
    episodes = rollout(policy, "backtrail.demo:Shop-v0", episodes=3).logs().load()
    assert {episodes.spec.actions.labels[action] for action in episodes.action} == {"tips"}


@pytest.mark.parametrize(
    ("log", "env"),
    [
        ("rllib/json/cartpole-small.json", "CartPole-v1"),
        ("rllib/json/pendulum-large.json", "Pendulum-v1"),
        ("d3rlpy/cartpole_v1.1.0.h5", "CartPole-v1"),
        ("peer-written/d3rlpy-continuous.h5", "Pendulum-v1"),
        ("peer-written/minari-hdf5", "CartPole-v1"),
        ("reagent/cartpole_pre_timeline.json.gz", "CartPole-v1"),
    ],
)
def test_the_logs_of_other_libraries_fit_their_environments(data, log, env):
    spec, environment = bt.read(data / log).spec, gymnasium.make(env)
    observation, _ = environment.reset(seed=0)
    found = matched(spec.features, environment.observation_space, observation)
    assert (
        np.hstack([found[feature.name] for feature in spec.features]).tolist()
        == observation.tolist()
    )
    match = ActionMatch(spec.actions, ActionEntries(environment.action_space), rescale=False)
    assert match.entries(np.array([1])).tolist() == [[1]]
