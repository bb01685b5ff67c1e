"""Control tasks: telling them from tables, their best episodes, and the bet that `auto` makes."""

import numpy as np
import pytest

import backtrail as bt
from backtrail.spec import TrainOptions
from backtrail.training.best_episodes import best_rows, rank_episodes
from backtrail.training.control import best_bet, is_control, ladder
from tests.builders import make_episodes

EPISODES, STEPS = 200, 30


def played(style, returns, start=0.0, features=1):
    """Each episode's actions scatter around its `style`, and its whole return comes at the end."""
    rng, rows = np.random.default_rng(0), EPISODES * STEPS
    x, reward = rng.normal(size=(rows, features)), np.zeros(rows)
    x[::STEPS, 0], reward[STEPS - 1 :: STEPS] = start, returns
    action = np.repeat(style, STEPS)[:, None] + rng.normal(0, 0.1, (rows, 2))
    return make_episodes([STEPS] * EPISODES, x=x, action=action, reward=reward)


def test_the_best_episodes_are_a_steady_loggers_and_not_an_erratic_ones_lucky_runs():
    logger, luck = np.arange(EPISODES) % 4, np.random.default_rng(1).normal(size=EPISODES)
    episodes = played(
        logger, np.array([0, 0, 5, 9])[logger] + np.array([1, 1, 4, 1])[logger] * luck
    )
    assert (logger[np.argsort(episodes.returns())[-5:]] == 2).any()
    assert rank_episodes(episodes).mixed
    assert set(logger[best_rows(episodes, 0.2)[::STEPS]]) == {3}


def test_an_easy_start_does_not_make_an_episode_one_of_the_best():
    start, skill = np.linspace(-1, 1, EPISODES), np.arange(EPISODES) % 4 == 0
    episodes = played(np.zeros(EPISODES), 10 * start + 2 * skill, start)
    assert not rank_episodes(episodes).mixed
    assert skill[best_rows(episodes, 0.25)[::STEPS]].mean() > 0.9


def test_the_clone_of_the_best_episodes_plays_as_they_do():
    logger = np.arange(EPISODES) % 4
    logs = bt.Logs.from_episodes(played(logger, logger))
    policy = bt.train(logs, algorithm="bc", hidden=[32], updates=600, set={"best_episodes": 0.2})
    assert np.ravel(policy.act({"x": [[0.0]]})["action"][0]) == pytest.approx([3, 3], abs=0.1)


def test_with_many_dimensions_the_logs_shape_makes_the_bet():
    logger, luck = np.arange(EPISODES) % 4, np.random.default_rng(1).normal(size=EPISODES)
    mixed = bt.Logs.from_episodes(played(logger, logger, features=15))
    alone = bt.Logs.from_episodes(played(0 * logger, luck, features=15))
    assert list(ladder(mixed, TrainOptions())) == ["best-episodes", "clone"]
    first, last = ladder(alone, TrainOptions()).values()
    assert first.algorithm != "bc" == last.algorithm
    assert (first.n_step, last.n_step) == (10, 1)
    assert {one.n_step for one in ladder(alone, TrainOptions(n_step=2)).values()} == {2}
    assert len(ladder(alone, TrainOptions(env="Any-v0"))) > 3


def test_a_set_key_goes_to_the_candidates_that_have_it():
    logs = bt.rollout("random", "Pendulum-v1", episodes=2).logs()
    found = ladder(logs, TrainOptions(set={"expectile": 0.9, "dropout": 0.1})).values()
    assert all(("expectile" in one.set) == (one.algorithm == "iql") for one in found)
    assert all("dropout" in one.set for one in found)
    with pytest.raises(bt.BacktrailError, match="Did you mean 'expectile'"):
        ladder(logs, TrainOptions(set={"expectil": 0.9}))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"])
def test_a_physical_system_is_a_control_task(env):
    assert is_control(bt.rollout("random", env, steps=2000).logs())


def test_customers_who_drift_slowly_are_not():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(EPISODES, STEPS, 3)).cumsum(axis=1).reshape(-1, 3)
    episodes = make_episodes([STEPS] * EPISODES, x=x, action=rng.integers(2, size=len(x)))
    assert not is_control(bt.Logs.from_episodes(episodes))


@pytest.fixture(scope="module")
def poles():
    """Random play, and clones of it, of a rule that balances and of one that does not."""
    logs = bt.rollout("random", "CartPole-v1", episodes=200).logs()
    episodes, trained = logs.load(), {}
    lean = episodes.features["obs"] @ [0.1, 0.3, 3, 1] > 0
    for name, action in {"falls": ~lean, "balances": lean, "clone": episodes.action}.items():
        relabelled = bt.Logs.from_episodes(episodes.replace(action=action.astype(np.int32)))
        trained[name] = bt.train(relabelled, algorithm="bc", hidden=[32], updates=500)
    return logs, trained


@pytest.mark.parametrize("env", [None, "CartPole-v1"])
@pytest.mark.slow
def test_the_bet_is_the_candidate_that_plays_best_in_a_real_or_a_learned_simulator(poles, env):
    logs, trained = poles
    bet = best_bet(logs, trained, TrainOptions(env=env))
    assert bet.name == "balances"
    assert ("learned from the log" in bet.reason) == (env is None)
    for name, policy in trained.items():
        true = bt.rollout(policy, "CartPole-v1", keep=False).mean_return
        assert bet.scores[name] == pytest.approx(true, rel=0.4)


@pytest.mark.slow
def test_timid_auto():
    logs = bt.rollout("random", "Pendulum-v1", episodes=60).logs()
    policy = bt.train(logs, updates=3000, hidden=[32, 32], batch_size=64)
    assert policy.training["chosen_algorithm"] != "bc"
    assert policy.training["evaluation"]["verdict"] != "worse"
    # Random play and its clone get about -1,200.
    assert bt.rollout(policy, "Pendulum-v1", episodes=16, keep=False).mean_return > -900
