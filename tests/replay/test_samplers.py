import jax
import numpy as np
import pytest

from backtrail.replay.samplers import Prioritised, Uniform

KEY = jax.random.key(0)


def draw(sampler, state, count, step=0):
    _, items, weights = jax.jit(sampler.sample, static_argnums=2)(state, count, 100_000, step, KEY)
    return np.asarray(items), np.asarray(weights)


def test_uniform_draws_every_valid_item_equally():
    items, weights = draw(Uniform(), (), 7)
    assert np.bincount(items) / 100_000 == pytest.approx([1 / 7] * 7, abs=0.005)
    assert (weights == 1).all()


@pytest.mark.parametrize(("step", "beta"), [(0, 0.5), (50, 0.75), (999, 1)])
def test_prioritised_frequencies_and_weights_match_the_priorities(step, beta):
    sampler = Prioritised(alpha=0.5, beta=0.5, anneal=100, epsilon=1e-9)
    # Of 300 items, three get the priorities 100, 200 and 3; the others keep 1.
    state = jax.jit(sampler.observe)(
        sampler.init(1000, 300), np.array([0, 17, 299]), np.array([1e4, -4e4, 9])
    )
    items, weights = draw(sampler, state, 300, step)
    shares = np.bincount(items) / 100_000
    assert len(shares) == 300
    assert shares[[0, 17, 299, 5]] == pytest.approx(
        np.array([100, 200, 3, 1]) / 600, rel=0.02, abs=6e-4
    )
    assert weights[items == 17][0] == pytest.approx(200**-beta, rel=1e-4)
    assert weights.max() == 1
