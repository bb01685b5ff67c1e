"""The CNN and the transformer."""

import jax
import numpy as np
import pytest

import backtrail as bt
from backtrail import models
from tests.policy.examples import (
    TABULAR,
    chances,
    example_rows,
    make_coding,
    make_config,
    onnx_chances,
    policy_of,
)
from tests.serving.conftest import running
from tests.training.compiling import quick_compilation  # noqa: F401


def cnn(shape, **fields):
    return models.CNNConfig(inputs=models.ModelSpec(images=(("image:a", shape),)), **fields)


def seen_pixels(config):
    """Whether each pixel moves the latent. Positive weights keep every ReLU open."""
    encoder, shape = config.build().with_dummy_weights([0.1]), config.image_shape
    slope = jax.jit(jax.grad(lambda image: encoder({"image:a": image})[0].sum()))
    return np.asarray(slope(np.ones((1, *shape), np.float32)))[0] > 0


@pytest.mark.parametrize("shape", [(32, 32), (64, 45, 3), (9, 7, 30)])
def test_blind_cnn(shape):
    assert seen_pixels(cnn(shape)).all()


def test_a_stored_cnn_is_built_and_described_as_it_was():
    stored = cnn((32, 32)).model_dump(mode="json", exclude={"channels", "revision"})
    config = models.CNNConfig.model_validate(stored)
    assert config.model_dump(mode="json") == stored
    assert seen_pixels(config).any(axis=1).tolist() == [True] * 26 + [False] * 6


@pytest.mark.parametrize(
    ("shape", "fields", "plane"),
    [
        ((9, 32, 32), {}, (32, 32, 9)),
        ((32, 32, 9), {}, (32, 32, 9)),
        ((12, 8, 8), {}, (8, 8, 12)),
        ((8, 8, 12), {}, (8, 8, 12)),
        ((6, 20, 30), {}, (20, 30, 6)),
        ((6, 20, 30), {"channels": "last"}, (6, 20, 30)),
    ],
)
def test_channels_first(shape, fields, plane):
    assert cnn(shape, **fields).planes[0] == plane


def transformer(**fields):
    tokens = models.MLPConfig(layers=models.Layers(hidden=(8,)))
    return models.TransformerConfig(tokenizer=tokens, size=8, heads=2, **fields)


def test_a_transformer_sees_its_context_and_nothing_later():
    encoder = transformer(blocks=1, context=3, inputs=models.ModelSpec(numbers=2)).build()
    x = np.random.default_rng(0).normal(size=(1, 8, 2)).astype(np.float32)
    slope = jax.jit(jax.grad(lambda x: encoder({"numbers": x})[0][0, 5, 0]))(x)
    assert np.flatnonzero(np.asarray(slope)[0].any(axis=1)).tolist() == [2, 3, 4, 5]


@pytest.fixture(scope="module")
def attending():
    """A policy, episodes longer than its context, and its chances by one pass over each."""
    coding = make_coding(TABULAR)
    config = make_config(coding, transformer(context=2))
    policy = policy_of(coding, config, actor := config.build(seed=1), sample=True)
    rows = example_rows(policy, lengths=(6, 6))
    columns = {f.name: np.array([row[f.name] for row in rows]) for f in TABULAR}
    coded = coding.encode(columns | {"x": columns["x"].astype(float)}, len(rows))
    inputs = {name: column.reshape(2, 6, -1) for name, column in coded.items()}
    expected = jax.jit(lambda: jax.nn.softmax(actor(inputs)[0]["scores"]))()
    return policy, rows, inputs, np.asarray(expected).reshape(12, 3)


def test_a_transformer_is_saved_served_and_exported_step_by_step(attending, tmp_path):
    policy, rows, _, expected = attending
    policy.save(tmp_path / "p")
    assert chances(bt.load(tmp_path / "p").act(rows, probabilities=True)) == pytest.approx(
        expected, abs=1e-5
    )
    policy.export_onnx(tmp_path / "p.onnx")
    assert onnx_chances(tmp_path / "p.onnx", rows) == pytest.approx(expected, abs=1e-5)
    with running(tmp_path / "p") as client:
        served = [client.act(row)[0] for row in rows]
    taken = ["abc".index(decision["action"]) for decision in served]
    propensities = [decision["propensity"] for decision in served]
    assert propensities == pytest.approx(expected[np.arange(12), taken], abs=1e-5)


def test_pytorch_agrees_on_the_transformer_and_the_padded_cnn(attending):
    torch = pytest.importorskip("torch")
    from backtrail.models.torch_build import carry_weights

    policy, _, inputs, expected = attending
    outputs, _ = policy.to_torch().actors[0](jax.tree.map(torch.as_tensor, inputs))
    found = outputs["scores"].softmax(-1).detach().numpy().reshape(12, 3)
    assert found == pytest.approx(expected, abs=1e-5)

    config = cnn((5, 21, 32))
    in_jax, in_torch = config.build(), config.build("torch")
    carry_weights(in_jax, in_torch)
    images = np.random.default_rng(0).integers(0, 256, (2, 5, 21, 32), np.uint8)
    latent = in_torch({"image:a": torch.as_tensor(images)})[0].detach().numpy()
    assert latent == pytest.approx(
        np.asarray(jax.jit(lambda: in_jax({"image:a": images})[0])()), abs=1e-5
    )
