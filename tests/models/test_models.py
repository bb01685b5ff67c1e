import equinox as eqx
import jax
import numpy as np
import pytest

from backtrail import models
from backtrail.models.layers import Linear
from backtrail.models.model import count_parameters
from backtrail.spec import OptionError
from tests.training.compiling import quick_compilation  # noqa: F401

SPEC = models.ModelSpec(numbers=3)
SMALL = models.MLPConfig(inputs=SPEC, layers=models.Layers(hidden=(4,)))
GRU = models.GRUConfig(inputs=SPEC, tokenizer=SMALL, size=2)
X = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)


def test_parameters_are_counted():
    assert SMALL.build().parameter_counts() == (3 * 4 + 4, 0)
    assert GRU.build().parameter_counts() == (16 + (4 * 6 + 6) + (2 * 6 + 6), 0)
    linear = Linear(2, 3, np.random.default_rng(0))
    assert count_parameters([linear, models.Fixed(linear)]) == (9, 9)


def test_fixed_weights_get_no_gradient():
    gradient = eqx.filter_grad(lambda fixed: fixed.value.sum())(
        models.Fixed(np.ones(2, np.float32))
    )
    assert gradient.held.tolist() == [0, 0]


def test_dummy_weights_fill_each_tensor_with_the_next_value():
    encoder = SMALL.build().with_dummy_weights([1.0, 2.0])  # The bias sorts before the weight.
    latent, state = encoder({"numbers": np.array([[1, 2, 3]], np.float32)})
    assert (latent.tolist(), state, encoder.initial_state(1)) == ([[13] * 4], {}, {})


def test_a_wrong_input_names_its_key_and_both_shapes():
    with pytest.raises(models.SpecError, match=r"'numbers' has shape \(2, 7\), but \(2, 3\)"):
        jax.eval_shape(SMALL.build().__call__, {"numbers": np.zeros((2, 7), np.float32)})
    with pytest.raises(models.SpecError, match=r"state 'hidden' has shape \(2, 9\), but \(2, 2\)"):
        GRU.build()({"numbers": X}, {"hidden": np.zeros((2, 9))})
    with pytest.raises(TypeError):
        SMALL.build().input_specs["numbers"] = None


@pytest.mark.parametrize("config", [GRU, models.LSTMConfig(inputs=SPEC, tokenizer=SMALL, size=2)])
def test_a_sequence_gives_what_its_steps_give_one_by_one(config):
    run = eqx.filter_jit(lambda encoder, x, state: encoder({"numbers": x}, state))
    encoder = config.build()
    whole, _ = run(encoder, X, state := encoder.initial_state(2))
    for t in range(5):
        latent, state = run(encoder, X[:, t : t + 1], state)
        assert np.asarray(latent)[:, 0] == pytest.approx(np.asarray(whole)[:, t], abs=1e-6)


@pytest.mark.parametrize(
    ("options", "latents", "states", "copies"),
    [
        ({"shared": True}, ["actor", "critic"], ["hidden"], 1),
        ({}, ["actor", "critic"], ["actor.hidden", "critic.hidden"], 2),
        ({"inference_only": True}, ["actor"], ["actor.hidden"], 1),
    ],
)
def test_actor_critic_encoders(options, latents, states, copies):
    encoder = models.ActorCriticConfig(encoder=GRU, **options).build()
    found, state = jax.eval_shape(lambda: encoder({"numbers": X}, encoder.initial_state(2)))
    assert {name: latent.shape for name, latent in found.items()} == dict.fromkeys(
        latents, (2, 5, 2)
    )
    assert sorted(state) == states
    assert encoder.parameter_counts().trainable == 64 * copies


def test_dropout_needs_a_key():
    layers = models.Layers(hidden=(400,), activation="tanh", dropout=0.5)
    encoder, inputs = models.MLPConfig(inputs=SPEC, layers=layers).build(), {"numbers": X[0]}
    plain, dropped = (
        np.asarray(encoder(inputs)[0]),
        np.asarray(encoder(inputs, key=jax.random.key(0))[0]),
    )
    assert (dropped == 0).mean() == pytest.approx(0.5, abs=0.05)
    assert dropped[dropped != 0] == pytest.approx(2 * plain[dropped != 0])


def test_a_config_is_frozen_and_survives_json():
    config = models.ActorConfig(encoder=GRU, head=models.ScoreHeadConfig(latent=2, size=3))
    assert models.ActorConfig.model_validate_json(config.model_dump_json()) == config
    with pytest.raises(ValueError, match="frozen"):
        GRU.size = 3


def test_a_framework_of_ones_own():
    models.register_framework("sizes", lambda config, seed: config.latent)
    assert GRU.build("sizes") == 2
    with pytest.raises(OptionError, match="Did you mean 'torch'"):
        GRU.build("troch")
