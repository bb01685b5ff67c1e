"""Which state of a run is kept, what callbacks see, and the optimiser's settings."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import backtrail as bt
from backtrail import models
from backtrail.algorithms import Trained
from backtrail.algorithms.optimising import Optimiser
from tests.training.compiling import quick_compilation  # noqa: F401
from tests.training.logs import bandit, delayed_reward, interrupt_at, same_learner

RNG = np.random.default_rng(0)
NOISE = {
    "x": RNG.normal(size=(2000, 15)),
    "action": RNG.choice(list("abcd"), 2000),
    "reward": RNG.normal(size=2000),
}
UNIT = RNG.uniform(size=500)
DQN = {"algorithm": "dqn", "hidden": [32, 32], "set": {"held_out": 0}}


def chances(policy, rows):
    answers = policy.with_rule(sample=True).act(rows, probabilities=True)
    return np.array([answers[name] for name in answers if name.startswith("p_")])


def test_noisy_clone(data):
    import pandas

    trial = pandas.read_csv(data / "trials/ACTG175.txt", sep=" ")
    features = list(trial.columns[1:16])
    logs = bt.read(trial[:1500], action="arms", reward="cd420", features=features)
    policy = bt.train(logs, algorithm="bc")
    new = {name: trial[name][1500:].to_numpy() for name in features}
    assert chances(policy, new) == pytest.approx(0.25, abs=0.13)


def test_a_run_stops_early_unless_its_updates_are_given():
    stopped = bt.train(NOISE, algorithm="bc")
    assert stopped.training["kept_updates"] < 100 < stopped.training["updates"] < 3000
    assert chances(stopped, {"x": -NOISE["x"]}).min() > 0.1
    whole = bt.train(NOISE, algorithm="bc", updates=3000)
    assert whole.training["kept_updates"] == whole.training["updates"] == 3000
    assert chances(whole, {"x": -NOISE["x"]}).min() < 0.001


def test_a_run_that_stops_early_resumes_exactly(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        bt.train(NOISE, algorithm="bc", out=tmp_path / "p", callbacks=[interrupt_at(500)])
    undisturbed = bt.train(NOISE, algorithm="bc")
    for _ in range(2):  # The second time, it has finished.
        resumed = bt.train(NOISE, algorithm="bc", out=tmp_path / "p", resume=True)
        assert same_learner(resumed, undisturbed)
        assert resumed.training["updates"] == undisturbed.training["updates"]


class Contrary(gymnasium.Env):
    """Pays for `lo`, where the logs pay for `hi`."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    action_labels = ("lo", "hi")

    def reset(self, *, seed=None, options=None):
        return np.float32([0.5]), {}

    def step(self, action):
        return np.float32([0.5]), float(action == 0), True, False, {}


def test_rollouts_choose_the_checkpoint_and_draw_its_curve(tmp_path):
    first = bt.train(bandit(UNIT, lambda x: "lo"), updates=100, **DQN)
    later, env = bandit(UNIT, lambda x: "hi"), f"{__name__}:Contrary"
    assert bt.train(later, start=first, updates=1000).act({"x": [0.5]})["action"][0] == "hi"
    chosen = bt.train(later, start=first, updates=1000, env=env, out=tmp_path / "p")
    assert chosen.act({"x": [0.5]})["action"][0] == "lo"
    curve = chosen.training["curves"]["env_return"]
    assert (len(curve), curve[0], curve[-1]) == (11, 1, 0)
    [events] = (tmp_path / "p").rglob("events.out.tfevents*")
    assert b"env_return" in events.read_bytes()
    with pytest.raises(bt.BacktrailError, match="Did you mean 'CartPole-v1'"):
        bt.train(later, env="Cartpol-v1", **DQN)


@pytest.mark.parametrize(("answer", "updates"), [(np.True_, 5), (jnp.array(True), 5), (1.0, 20)])
def test_numpy_true(answer, updates):
    rows = bandit(UNIT, lambda x: "hi")
    policy = bt.train(rows, updates=20, log_every=5, callbacks=[lambda progress: answer], **DQN)
    assert policy.training["updates"] == updates


def test_a_callback_logs_metrics_of_its_own(tmp_path):
    def halves(progress):
        return {"half": np.float32(progress.step / 2)}

    rows = bandit(UNIT, lambda x: "hi")
    policy = bt.train(rows, updates=20, log_every=10, callbacks=[halves], out=tmp_path / "p", **DQN)
    assert policy.training["curves"]["half"] == [5, 10]
    [events] = (tmp_path / "p").rglob("events.out.tfevents*")
    assert events.read_bytes().count(b"half") == 2


def test_snapshot():
    logs, taken = bt.read(delayed_reward(continuous=True)), []
    options = DQN | {"algorithm": "td3bc"}
    whole = bt.train(
        logs, updates=40, log_every=20, callbacks=[lambda p: taken.append(p.policy())], **options
    )
    assert same_learner(bt.train(logs, start=taken[0], updates=20), whole)


class Frozen(bt.Sampler):
    def sample(self, state, count, size, step, key):
        return state, (np.random.random(size) * count).astype(int), jnp.ones(size)


def test_frozen_sampler():
    logs = bt.read(bandit(UNIT, lambda x: "hi"))
    with pytest.raises(bt.BacktrailError, match=r"Frozen draws from np\.random.*jax\.random"):
        bt.train(logs, sampler=Frozen(), **DQN)
    with pytest.raises(bt.BacktrailError, match="every batch would be the same"):
        bt.batches(logs, sampler=Frozen())


def test_training_with_64_bits_switched_on_gives_the_same_policy():
    rows = bandit(UNIT, lambda x: "hi")
    with jax.enable_x64():
        wide = bt.train(rows, updates=20, **DQN)
    assert same_learner(wide, bt.train(rows, updates=20, **DQN))


@pytest.mark.parametrize(
    ("settings", "after"),
    [
        ({}, [0.9, 0.9]),
        ({"optimiser": "sgd"}, [0.7, 0.6]),
        ({"optimiser": "sgd", "clip_norm": 1}, [0.94, 0.92]),
        ({"optimiser": "adamw", "weight_decay": 0.5}, [0.85, 0.85]),
        ({"optimiser": "lion"}, [0.9, 0.9]),
        ({"optimiser": "rmsprop"}, [1 - 0.1**0.5] * 2),
    ],
)
def test_one_step_of_each_optimiser(settings, after):
    """From weights of 1, down a slope of (3, 4), at a rate of 0.1."""
    network = np.ones(2, np.float32), models.Fixed(np.ones(2, np.float32))

    def step(trained):
        return trained.descend(lambda weights: (weights[0] @ np.float32([3, 4]), None), 0.1)[0]

    moved, fixed = jax.jit(step)(Trained.of(network, Optimiser(**settings))).network
    assert np.asarray(moved) == pytest.approx(after, abs=1e-5)
    assert fixed.held.tolist() == [1, 1]


def test_schedules():
    done = np.array([0, 25, 50, 100])
    cosine = Optimiser(schedule="cosine").scheduled(2, done, 100)
    assert np.asarray(cosine) == pytest.approx([2, 1 + 0.5**0.5, 1, 0], abs=1e-6)
    linear = Optimiser(schedule="linear", warm_up=10).scheduled(2, done, 100)
    assert np.asarray(linear) == pytest.approx([0.2, 1.5, 1, 0])


def test_the_optimisers_settings_reach_the_loop_and_may_change_when_continuing():
    rows, settings = bandit(UNIT, lambda x: "hi"), {"optimiser": "sgd", "clip_norm": 1e-3}
    first = bt.train(rows, updates=0, **DQN)
    settings |= {"warm_up": 4, "learning_rate": 100}
    second = bt.train(rows, start=first, updates=1, set=settings)
    before, after = first.learner.arrays, second.learner.arrays
    moves = [after[name] - before[name] for name in before if "state/q.network" in name]
    assert np.linalg.norm(np.concatenate(moves, axis=None)) == pytest.approx(
        100 / 4 * 1e-3, rel=1e-3
    )
