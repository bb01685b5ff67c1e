"""A user's own encoder, algorithm, sampler, transforms and callbacks."""

import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import backtrail as bt
from backtrail import algorithms, models
from backtrail.models.encoder_registry import ENCODERS
from backtrail.replay.samplers import Sampler
from tests.training.compiling import quick_compilation  # noqa: F401
from tests.training.logs import bandit, interrupt_at, same_learner

X = np.random.default_rng(1).uniform(-1, 1, 500)
ROWS = bandit(X, lambda x: np.where(x > 0, "hi", "lo"))
OPTIONS = {
    "algorithm": "dqn",
    "hidden": [16],
    "updates": 800,
    "batch_size": 64,
    "set": {"held_out": 0},
}


def answers(policy):
    return list(policy.act({"x": [-0.8, 0.8]})["action"])


class Library(models.Encoder):
    network: eqx.nn.MLP  # It holds functions as well as arrays.

    def encode(self, inputs, state, key):
        return jax.vmap(self.network)(inputs["numbers"]), state


@models.register_encoder
class LibraryConfig(models.EncoderConfig):
    kind: str = "library"
    width: int = 4

    @property
    def latent(self):
        return self.width

    def build_jax(self, key):
        return Library(self, eqx.nn.MLP(self.inputs.numbers, self.width, 8, 1, key=key))


def test_an_encoder_of_ones_own_survives_saving_but_is_never_imported(tmp_path, monkeypatch):
    bt.train(ROWS, encoder=LibraryConfig(width=6), out=tmp_path / "p", **OPTIONS)
    assert answers(bt.load(tmp_path / "p")) == ["lo", "hi"]
    monkeypatch.delitem(ENCODERS, "library")
    with pytest.raises(bt.BacktrailError, match="'library' is not registered"):
        bt.load(tmp_path / "p")


@algorithms.register_algorithm
class CloneMarked(algorithms.Algorithm):
    name: ClassVar = "clone-marked"
    bootstraps: ClassVar = False
    extras: ClassVar = ("mark",)

    def init(self, task, seed):
        config = models.ActorConfig(encoder=task.encoder, head=algorithms.acting_head(task))
        return algorithms.Trained.of(config.build(seed=seed))

    def update(self, state, batch, step, key):
        def loss(actor):
            logs = jax.nn.log_softmax(actor.head(batch.encode(actor.encoder))["scores"])
            errors = -batch.extras["mark"] * logs[jnp.arange(len(logs)), batch.action]
            return batch.mean(errors), algorithms.Report({"loss": batch.mean(errors)}, errors)

        return state.descend(loss, self.learning_rate)

    def actor(self, state):
        return state.network


def test_an_algorithm_of_ones_own_with_a_column_from_a_transform(tmp_path):
    transforms = [lambda episodes: {"mark": episodes.reward == 0}]
    bt.train(
        ROWS, transforms=transforms, out=tmp_path / "p", **OPTIONS | {"algorithm": CloneMarked()}
    )
    assert answers(bt.load(tmp_path / "p")) == ["hi", "lo"]


class InTurn(Sampler):
    stride: int = 1

    def init(self, slots, count):
        return {"visits": np.zeros(slots, np.int32), "last_step": np.int32(-1)}

    def sample(self, state, count, size, step, key):
        items = self.stride * (step * size + jnp.arange(size)) % count
        return state | {"last_step": step}, items, jnp.ones(size)

    def observe(self, state, items, losses):
        return state | {"visits": state["visits"].at[items].add(losses >= 0)}


def test_a_sampler_of_ones_own_runs_on_every_update_and_is_checkpointed(tmp_path):
    options = OPTIONS | {
        "sampler": InTurn(),
        "batch_size": 50,
        "updates": 20,
        "set": {"held_out": 0, "stride": 2},
    }
    with pytest.raises(KeyboardInterrupt):
        bt.train(ROWS, out=tmp_path / "p", callbacks=[interrupt_at(7)], **options)
    arrays = bt.train(ROWS, out=tmp_path / "p", resume=True, **options).learner.arrays
    assert arrays["default/sampling/0/visits"][:500].tolist() == [4, 0] * 250
    assert arrays["default/sampling/0/last_step"] == 19


def test_callbacks_run_as_often_as_asked_and_can_stop_the_run():
    steps = []

    def callback(progress):
        steps.append(progress.step)
        return progress.step == 9

    callback.every = 3
    policy = bt.train(ROWS, callbacks=[callback], **OPTIONS)
    assert steps == [3, 6, 9]
    assert same_learner(policy, bt.train(ROWS, **OPTIONS | {"updates": 9}))


@pytest.mark.parametrize("hold", ["nothing", "raw", "transformed"])
def test_a_transform_shapes_what_is_learned_however_the_data_is_held(hold):
    policy = bt.train(
        ROWS, transforms=[lambda episodes: {"reward": -episodes.reward}], hold=hold, **OPTIONS
    )
    assert answers(policy) == ["hi", "lo"]


def test_a_transform_gets_fresh_weights_unless_its_result_is_held():
    steps = []

    def note(episodes, policy):
        steps.append(policy.training["global_step"])
        return {}

    options = OPTIONS | {"updates": 9, "set": {"refresh_every": 3, "held_out": 0}}
    bt.train(ROWS, transforms=[note], **options)
    assert steps == [0, 3, 6]
    with pytest.warns(bt.BacktrailWarning, match="only the first weights"):
        bt.train(ROWS, transforms=[note], hold="transformed", **options)
    assert steps[3:] == [0]


def test_an_error_on_the_prefetch_thread_reaches_the_caller():
    calls = iter(range(3))
    with pytest.raises(IndexError):
        bt.train(
            ROWS, transforms=[lambda episodes: [{}, {}][next(calls)]], hold="nothing", **OPTIONS
        )


TWO_DEVICES = """
import jax, jax.numpy as jnp, numpy as np
import backtrail as bt
from backtrail.replay.devices import own_rows
from backtrail.replay.samplers import Sampler
from tests.training.logs import delayed_reward

class Given(Sampler):
    def sample(self, state, count, size, step, key):
        return state, own_rows(lambda rows: (step * rows + jnp.arange(rows)) % count, size), jnp.ones(size)

for name in ("td3bc", "marwil"):
    logs = bt.read(delayed_reward(continuous=True, episodes=100))
    options = dict(algorithm=name, hidden=4, updates=20, batch_size=16, sampler=Given(), set={"held_out": 0})
    two, one = (bt.train(logs, devices=devices, **options).learner.arrays for devices in (2, 1))
    for key in one:
        np.testing.assert_allclose(two[key], one[key], atol=1e-4, err_msg=key)
"""


@pytest.mark.slow
def test_two_devices_reach_the_weights_of_one_on_the_joined_batches():
    subprocess.run([sys.executable, "-c", TWO_DEVICES], check=True, cwd=Path(__file__).parents[2])
