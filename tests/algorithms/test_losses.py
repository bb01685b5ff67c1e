"""Each loss on numbers that can be checked on paper. The networks are linear, with set weights."""

import math
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from backtrail import models
from backtrail.algorithms import Batch, Task
from backtrail.algorithms.bc import BC
from backtrail.algorithms.bcq import BCQ
from backtrail.algorithms.cql import DiscreteCQL
from backtrail.algorithms.cql_continuous import ContinuousCQL, sampled_gap, squash
from backtrail.algorithms.dqn import DQN
from backtrail.algorithms.iql import IQL
from backtrail.algorithms.marwil import MARWIL
from backtrail.algorithms.rebrac import ReBRAC
from backtrail.algorithms.td3 import TD3
from backtrail.algorithms.td3bc import TD3BC
from backtrail.spec import ContinuousActions, DiscreteActions
from tests.training.compiling import quick_compilation  # noqa: F401

ENCODER = models.CombinerConfig(inputs=models.ModelSpec(numbers=2))
DISCRETE = Task(ENCODER, models.Layers(hidden=()), DiscreteActions(labels=("a", "b", "c")))
CONTINUOUS = Task(ENCODER, models.Layers(hidden=()), ContinuousActions(low=(-1,), high=(1,)))
LOG_136 = np.log([1, 3, 6]).tolist()


def one_step(action=0, **more):
    """From the state (1, 0) to (0, 1) with reward 1 and discount 0.5: weight rows are their outputs."""
    return Batch(
        inputs={"numbers": jnp.array([[1.0, 0]])},
        next_inputs={"numbers": jnp.array([[0.0, 1]])},
        action=jnp.array([action]),
        reward=jnp.ones(1),
        discount=jnp.full(1, 0.5),
        weight=jnp.ones(1),
        **{"has_target": jnp.array([True])}
        | {key: jnp.array([value]) for key, value in more.items()},
    )


def update(algorithm, task, batch, weights, step=0):
    """Weights are zero, but for those whose names hold a key of `weights`."""
    state = algorithm.init(task, 0)
    chosen = {name: np.zeros_like(array) for name, array in models.weights_of(state).items()}
    for part, value in weights.items():
        names = [name for name in chosen if part in name and ".moments." not in name]
        assert names, part
        chosen |= {name: np.reshape(value, chosen[name].shape) for name in names}
    run = eqx.filter_jit(
        lambda state, batch: algorithm.update(state, batch, jnp.array(step), jax.random.key(0))
    )
    state, report = run(models.with_weights(state, chosen), batch)
    return state, {name: float(value) for name, value in report.metrics.items()}


def metrics(*arguments, **options):
    return update(*arguments, **options)[1]


def test_bc_is_cross_entropy_over_the_allowed_actions():
    weights = {"output.weight": [LOG_136, [0, 0, 0]]}
    assert metrics(BC(), DISCRETE, one_step(), weights)["loss"] == pytest.approx(math.log(10))
    masked = one_step(allowed=[True, True, False])
    assert metrics(BC(), DISCRETE, masked, weights)["loss"] == pytest.approx(math.log(4))


def test_continuous_bc_is_squared_error():
    loss = metrics(BC(), CONTINUOUS, one_step([-0.25]), {"output.bias": math.atanh(0.5)})["loss"]
    assert loss == pytest.approx(0.75**2, abs=1e-6)


def test_mask_bootstrap():
    weights = {"output.weight": [[0, 0, 0], [2, 100, 6]]}
    masked = one_step(allowed=[True, True, False], next_allowed=[True, False, True])
    assert metrics(DQN(), DISCRETE, masked, weights)["loss"] == pytest.approx(4**2)
    assert metrics(DQN(), DISCRETE, one_step(), weights)["loss"] == pytest.approx(51**2)


@pytest.mark.parametrize(("double", "target"), [(True, 1 + 4 / 2), (False, 1 + 8 / 2)])
def test_double_dqn_chooses_with_one_network_and_scores_with_the_other(double, target):
    weights = {
        "q.network.head.output.weight": [[1, 0, 0], [0, 9, 0]],
        "target.head.output.weight": [[0, 0, 0], [0, 4, 8]],
    }
    assert metrics(DQN(double=double), DISCRETE, one_step(), weights)["loss"] == pytest.approx(
        (1 - target) ** 2
    )


def test_duelling_adds_the_value_to_advantages_below_the_best():
    weights = {"output.weight": [[1, 4, 2], [0, 0, 0]], "value.weight": [10, 0]}
    assert metrics(DQN(duelling=True), DISCRETE, one_step(), weights)["q"] == pytest.approx(
        10 + 1 - 4
    )


def test_cql_adds_the_gap_which_also_counts_on_rows_without_a_target():
    weights, cql = {"output.weight": [LOG_136, [0, 0, 0]]}, DiscreteCQL(conservatism=2)
    assert metrics(cql, DISCRETE, one_step(), weights)["loss"] == pytest.approx(
        1 + 2 * math.log(10)
    )
    last = one_step(has_target=False, allowed=[True, True, False])
    assert metrics(cql, DISCRETE, last, weights)["loss"] == pytest.approx(2 * math.log(4))


def test_bcq_bootstraps_only_from_actions_that_the_clone_finds_likely():
    # The clone gives a 1/6 of the chance of c, which is below the threshold, and b 1/2.
    weights = {
        "head.output.weight": [[0, 0, 0], [100, 6, 2]],
        "behaviour.output.weight": [[0, 0, 0], LOG_136],
    }
    assert metrics(BCQ(), DISCRETE, one_step(), weights)["loss"] == pytest.approx(
        4**2 + math.log(3)
    )


def test_marwil_weights_cloning_by_the_normalised_advantage():
    # The return is 1 + 6 / 2 = 4 and the value 2; the first advantage is its own scale.
    found = metrics(MARWIL(beta=1.5), DISCRETE, one_step(), {"v_head.output.weight": [2, 6]})
    assert found["value_loss"] == pytest.approx(2)
    assert found["policy_loss"] == pytest.approx(math.exp(1.5) * math.log(3))


@pytest.mark.parametrize(("v", "side"), [(1, 0.7), (3, 0.3)])
def test_iql(v, side):
    weights = {
        "q_heads.0.output.weight": [[2, 0, 0], [0, 0, 0]],
        "q_heads.1.output.weight": [[5, 0, 0], [0, 0, 0]],
        "v_head.output.weight": [v, 6],
    }
    found = metrics(IQL(temperature=1, expectile=0.7), DISCRETE, one_step(), weights)
    assert found["td_loss"] == pytest.approx((2 - 4) ** 2 + (5 - 4) ** 2)
    assert found["value_loss"] == pytest.approx(side * (2 - v) ** 2)
    assert found["policy_loss"] == pytest.approx(math.exp(2 - v) * math.log(3))


# The actor plays 0.5, and the critics' values at the next state are 6 + 4a and 1 + 2a.
TWIN = {
    "actor.head.output.bias": math.atanh(0.5),
    "q_heads.0.output.weight": [0, 6, 4],
    "q_heads.1.output.weight": [0, 1, 2],
}


def test_td3_bootstraps_from_the_lower_critic_and_delays_the_actor():
    td3 = TD3(target_noise=0)
    state, found = update(td3, CONTINUOUS, one_step([0.0]), TWIN)
    assert found["loss"] == pytest.approx(2 * (1 + 2 / 2) ** 2)
    assert state.actor.network.head.output.bias == 0
    state, _ = update(td3, CONTINUOUS, one_step([0.0]), TWIN, step=1)
    assert state.actor.network.head.output.bias == pytest.approx(td3.learning_rate, rel=1e-3)


def test_ddpg_has_one_critic_and_no_noise():
    weights = {name: value for name, value in TWIN.items() if "q_heads.1" not in name}
    assert metrics(TD3(ddpg=True), CONTINUOUS, one_step([0.0]), weights)["loss"] == pytest.approx(
        (1 + 8 / 2) ** 2
    )


def test_td3bc_actor_loss():
    loss = TD3BC(alpha=2.5).actor_loss(jnp.array([-4.0]), jnp.array([[1.0, 0]]), one_step([0.0, 0]))
    assert loss == pytest.approx(2.5 + 1 / 2)


def test_values_are_scaled_by_their_whole_size_unless_centred():
    batch = replace(one_step([0.0]), value_offset=14.0)
    for centred, expected in [(True, 4 / 4), (False, 4 / 10)]:
        td3bc = TD3BC(alpha=1, centred=centred)
        assert td3bc.actor_loss(jnp.array([-4.0]), batch.action, batch) == pytest.approx(expected)


def test_rebrac_weights_cloning_by_the_standardised_advantage():
    batch = replace(one_step([0.0]), weight=jnp.ones(2))
    weights = ReBRAC(temperature=math.log(2)).cloning_weights(jnp.array([10.0, 30]), batch)
    assert weights.tolist() == pytest.approx([0.5 / 1.25, 2 / 1.25])


def test_rebrac_penalises_distance_from_the_logged_action_and_the_next_one():
    rebrac = ReBRAC(target_noise=0, actor_penalty=0.25, critic_penalty=1)
    assert rebrac.actor_loss(
        jnp.array([4.0]), jnp.array([[1.0, 1]]), one_step([0.0, 0])
    ) == pytest.approx(0.5 - 1)
    for known, penalty in [(True, 1), (False, 0)]:
        batch = one_step([0.0], next_action=[-0.5], has_next_action=known)
        assert metrics(rebrac, CONTINUOUS, batch, TWIN)["loss"] == pytest.approx(
            2 * (1 + (2 - penalty) / 2) ** 2
        )


def test_continuous_cql():
    action, log_density = squash(jnp.array([math.atanh(0.6)]), jnp.zeros(1), jnp.zeros(1))
    assert (action[0], log_density) == pytest.approx(
        (0.6, -math.log(math.sqrt(2 * math.pi) * 0.64))
    )
    gap = sampled_gap(jnp.log(jnp.array([[1.0, 3]])), jnp.log(jnp.array([[0.5, 0.5]])), jnp.ones(1))
    assert gap[0] == pytest.approx(math.log((2 + 6) / 2) - 1)
    # With Q flat in the action, the integral of exp Q over -1..1 is 2 exp Q.
    weights = {"q_heads.0.output.weight": [3, 2, 0], "q_heads.1.output.weight": [0, 6, 0]}
    found = metrics(ContinuousCQL(draws=2000), CONTINUOUS, one_step([0.0]), weights)
    assert found["td_loss"] == pytest.approx((3 - 2) ** 2 + (0 - 2) ** 2)
    assert found["conservative_gap"] == pytest.approx(2 * math.log(2), abs=0.05)
