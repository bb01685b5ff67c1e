import jax
import numpy as np
import pytest

from backtrail import models
from backtrail.policy.perceptron import Perceptron
from tests.policy.examples import LABELS, PRICES, TABULAR, make_coding, make_config, random_inputs


@pytest.mark.parametrize(
    ("actions", "head", "layers"),
    [
        (LABELS, {}, {"activation": "relu"}),
        (LABELS, {"duelling": True}, {"activation": "silu", "layer_norm": True, "dropout": 0.5}),
        (LABELS, {"threshold": 0.9}, {"activation": "elu"}),
        (PRICES, {}, {"activation": "tanh"}),
        (PRICES, {"squashed": True}, {"hidden": ()}),
    ],
)
def test_numpy_gives_what_the_jax_model_gives(actions, head, layers):
    coding, rng = make_coding(TABULAR, actions), np.random.default_rng(0)
    head = head | {"layers": models.Layers(**{"hidden": (8, 6)} | layers)}
    config = make_config(coding, models.CombinerConfig(), head)
    actor = config.build()
    weights = {
        name: values + rng.normal(0, 0.2, values.shape).astype(np.float32)
        for name, values in models.weights_of(actor).items()
    }
    perceptron = Perceptron.of(config.model_dump(mode="json"), weights)
    assert perceptron.fits(coding)
    inputs = random_inputs(config.input_specs, (1100,), config.encoder)
    allowed = (rng.random((1100, 3)) < 0.5) | (np.arange(3) == 1)
    expected, _ = jax.jit(models.with_weights(actor, weights).__call__)(inputs, {}, allowed)
    found = perceptron(inputs, allowed)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-3 if head.get("squashed") else 1e-5)
    assert not Perceptron.of(config.model_dump(mode="json"), dict(list(weights.items())[1:])).fits(
        coding
    )
