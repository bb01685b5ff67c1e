"""The replay buffer, and samplers outside the training loop."""

import jax.numpy as jnp
import numpy as np
import pytest

from backtrail.replay.batches import batches
from backtrail.replay.buffer import ReplayBuffer
from backtrail.replay.samplers import Prioritised, Sampler
from backtrail.spec import DiscreteActions, LogError, OptionError
from tests.builders import make_episodes
from tests.replay.sources import Blocks

PROPORTIONAL = Prioritised(alpha=1, beta=1, epsilon=1e-9)


def shares(batch):
    values, counts = np.unique(batch["obs"], return_counts=True)
    return dict(zip(values.tolist(), counts / counts.sum(), strict=True))


def test_the_oldest_rows_are_evicted_and_the_rest_keep_their_next_state():
    buffer = ReplayBuffer(4)
    buffer.add(make_episodes([3], x=[1, 2, 3]))
    assert (len(buffer), set(shares(buffer.sample(200)))) == (3, {1, 2, 3})
    buffer.add(Blocks(make_episodes([1, 1], x=[10, 20]), 2))
    batch = buffer.sample(200)
    pairs = set(zip(batch["obs"][:, 0].tolist(), batch["next_obs"][:, 0].tolist(), strict=True))
    assert (len(buffer), pairs) == (4, {(2, 3), (3, 0), (10, 0), (20, 0)})
    buffer.add(make_episodes([9]))
    assert set(shares(buffer.sample(200))) == {5, 6, 7, 8}


def test_added_episodes_are_numbered_as_the_first_were():
    def log(labels):
        episodes = make_episodes([1])
        spec = episodes.spec.model_copy(update={"actions": DiscreteActions(labels=labels)})
        return episodes.replace(spec=spec)

    buffer = ReplayBuffer(1)
    buffer.add(log(("call", "push")))
    buffer.add(log(("push",)))
    assert buffer.sample(1)["action"] == [1]
    with pytest.raises(LogError, match="'email' is not among"):
        buffer.add(log(("email",)))


def test_episodes_that_do_not_fit_leave_the_buffer_as_it_was():
    buffer = ReplayBuffer(2)
    with pytest.raises(OptionError, match="empty"):
        buffer.sample()
    buffer.add(make_episodes([1], x=[7]))
    with pytest.raises(LogError, match="feature 'x'"):
        buffer.add(make_episodes([1], x=[[1, 2]]))
    with pytest.raises(LogError, match="'bonus'"):
        buffer.add(make_episodes([1], propensity=np.ones(1), extras={"bonus": np.ones(1)}))
    assert shares(buffer.sample(9)) == {7: 1}
    assert "propensity" not in buffer.sample(1)


def test_episodes_with_and_without_propensities_share_a_buffer():
    buffer = ReplayBuffer(3)
    for x, propensity in [(1, None), (2, np.full(1, 0.5)), (3, None)]:
        buffer.add(make_episodes([1], x=[x], propensity=propensity))
    batch = buffer.sample(50)
    expected = np.where(batch["obs"][:, 0] == 2, 0.5, np.nan)
    np.testing.assert_array_equal(batch["propensity"], expected)


def test_priorities_follow_losses_and_new_rows_get_the_largest():
    buffer = ReplayBuffer(3, sampler=PROPORTIONAL)
    buffer.add(make_episodes([3], x=[1, 2, 5]))
    first = buffer.sample(4000)
    buffer.report(first, first["obs"][:, 0])
    batch = buffer.sample(4000)
    assert shares(batch) == pytest.approx({1: 1 / 8, 2: 2 / 8, 5: 5 / 8}, abs=0.025)
    assert batch["weight"] == pytest.approx(1 / batch["obs"][:, 0])

    buffer.add(make_episodes([1], x=[9]))
    buffer.report(first, first["obs"][:, 0])  # The loss of the evicted 1 must not land on the 9.
    expected = {2: 2 / 12, 5: 5 / 12, 9: 5 / 12}
    assert shares(buffer.sample(4000)) == pytest.approx(expected, abs=0.025)


def test_batches_draw_by_reported_losses_among_the_newest_rows():
    log = make_episodes([4], x=[9, 1, 2, 5])
    stream = batches(log, 4000, sampler=PROPORTIONAL.replace(capacity=3))
    batch = next(stream)
    stream.report(batch, batch["obs"][:, 0])
    assert shares(next(stream)) == pytest.approx({1: 1 / 8, 2: 2 / 8, 5: 5 / 8}, abs=0.025)
    with pytest.raises(OptionError, match="one finite loss for each"):
        stream.report(batch, 0.5)


def test_a_users_sampler_gets_the_step_and_its_own_state():
    class Sweep(Sampler):
        stride: int = 1

        def init(self, slots, count):
            return np.float32(1)

        def sample(self, state, count, size, step, key):
            return state, jnp.full(size, step * self.stride % count), jnp.full(size, state)

        def observe(self, state, items, losses):
            return state + losses.sum()

    stream, seen = batches(make_episodes([6]), 2, epochs=1, sampler=Sweep(stride=2)), []
    for batch in stream:
        seen.append((batch["obs"][0, 0], batch["weight"][0]))
        stream.report(batch, [1, 2])
    assert seen == [(0, 1), (2, 4), (4, 7)]


def test_an_unknown_sampler_gets_the_closest_name():
    with pytest.raises(OptionError, match="Did you mean 'prioriti"):
        batches(make_episodes([1]), sampler="priority")
