import jax
import numpy as np
import pytest

from backtrail import models
from backtrail.policy.compiled import step
from backtrail.policy.numpy_network import NumpyNetwork
from backtrail.spec import CompositeActions
from tests.policy.examples import LABELS, PRICES, TABULAR, make_coding, make_config, random_inputs

PLAIN, LAYERS = models.CombinerConfig(), models.MLPConfig(layers=models.Layers(hidden=(5,)))
HISTORY = {"frames": 2, "previous_action": True, "previous_reward": True}
ATTENTION = models.TransformerConfig(tokenizer=LAYERS, size=8, heads=2, context=3)


@pytest.mark.parametrize(
    ("actions", "encoder", "views", "head", "layers"),
    [
        (LABELS, PLAIN, {}, {}, {"activation": "relu"}),
        (LABELS, LAYERS, HISTORY, {"duelling": True}, {"activation": "silu", "layer_norm": True}),
        (LABELS, models.GRUConfig(size=4), {}, {"threshold": 0.9}, {"activation": "elu"}),
        (PRICES, models.LSTMConfig(size=4), HISTORY, {}, {"activation": "tanh", "dropout": 0.5}),
        (PRICES, PLAIN, {}, {"squashed": True}, {"hidden": ()}),
        (CompositeActions(spaces=(LABELS, PRICES)), ATTENTION, {}, {}, {}),
    ],
)
def test_numpy_gives_what_the_jax_model_gives(actions, encoder, views, head, layers):
    coding, rng = make_coding(TABULAR, actions), np.random.default_rng(0)
    head = head | {"layers": models.Layers(**{"hidden": (8, 6)} | layers)}
    config = make_config(coding, encoder, head, **views)
    actor, settings = config.build(), config.model_dump(mode="json")
    weights = {
        name: values + rng.normal(0, 0.2, values.shape).astype(np.float32)
        for name, values in models.weights_of(actor).items()
    }
    network = NumpyNetwork.of(settings, weights)
    assert network.fits(coding)
    assert [*network.views.items()] == [*config.views.items()]
    assert [(k, v.shape[1:]) for k, v in network.initial_state(1).items()] == [
        (name, spec.shape) for name, spec in config.state_specs.items()
    ]
    inputs = random_inputs(config.input_specs, (1100,), config.encoder)
    state = random_inputs(config.state_specs, (1100,), config.encoder)
    state |= {name: np.float32(state[name] > 0) for name in state.keys() & {"filled"}}
    allowed = (rng.random((1100, 3)) < 0.5) | (np.arange(3) == 1)
    actor = models.with_weights(actor, weights)
    expected = jax.jit(lambda *given: step(actor, config.recurrent, *given))(inputs, state, allowed)
    for found, wanted in zip(network(inputs, state, allowed), expected, strict=True):
        assert found.keys() == wanted.keys()
        for name, values in wanted.items():
            assert found[name].dtype == np.float32
            np.testing.assert_allclose(
                found[name], values, atol=1e-3 if head.get("squashed") else 5e-5
            )
    assert not NumpyNetwork.of(settings, dict(list(weights.items())[1:])).fits(coding)
