import numpy as np
import pytest

from backtrail import models
from backtrail.policy import mix
from backtrail.spec import CompositeActions, Feature, OptionError
from tests.policy.examples import (
    ENCODERS,
    LABELS,
    PRICES,
    TABULAR,
    WEIGHTS,
    example_policy,
    example_rows,
    fixed_policy,
    make_coding,
    make_config,
    random_inputs,
)

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")


def assert_agree(in_jax, in_torch, *arguments):
    expected = jax.jit(lambda model, *given: model(*given))(in_jax, *arguments)
    with torch.no_grad():
        found = in_torch.eval()(*jax.tree.map(torch.as_tensor, arguments))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(expected), jax.tree.leaves(found), strict=True):
        np.testing.assert_allclose(theirs, ours, rtol=1e-4, atol=1e-5)
    assert in_torch.parameter_counts() == in_jax.parameter_counts()


def carried(config):
    from backtrail.models.torch_build import carry_weights

    in_jax, in_torch = config.build(seed=3), config.build("torch")
    carry_weights(in_jax, in_torch)
    return in_jax, in_torch


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("encoder", ENCODERS)
def test_jax_and_pytorch_agree(encoder, weights):
    policy = example_policy(encoder, weights)
    (component,) = policy.subpolicy_for().components
    config = component.scorer.config
    if weights == "dummy":
        in_torch = config.build("torch").with_dummy_weights()
    else:
        in_torch = policy.to_torch().actors[0]
    inputs = random_inputs(config.input_specs, (2, 3), config.encoder)
    state = random_inputs(config.state_specs, (2,), config.encoder)
    assert_agree(component.scorer.actor, in_torch, inputs, state)


@pytest.mark.parametrize(
    ("actions", "head"),
    [
        (
            LABELS,
            {"duelling": True, "threshold": 0.8, "layers": {"hidden": [5], "activation": "elu"}},
        ),
        (PRICES, {"squashed": True, "layers": {"hidden": [5], "activation": "tanh"}}),
        (CompositeActions(spaces=(LABELS, PRICES, LABELS)), {}),
        (CompositeActions(spaces=(LABELS, LABELS)), {}),
    ],
)
def test_heads_agree(actions, head):
    config = make_config(make_coding(TABULAR, actions), head=head, previous_action=True)
    inputs = random_inputs(config.input_specs, (6,), config.encoder)
    allowed = np.tile([[True, False, True]], (6, 1)) if actions is LABELS else None
    assert_agree(*carried(config), inputs, {}, allowed)


@pytest.mark.parametrize("shape", [(7, 6), (2, 7, 6)])
def test_grey_and_channel_first_images_agree(shape):
    coding = make_coding((Feature(name="photo", kind="image", shape=shape),))
    config = ENCODERS["cnn"][0].reading(models.ModelSpec.of(coding, frames=2))
    assert_agree(*carried(config), random_inputs(config.input_specs, (3,), config))


@pytest.mark.parametrize("form", [{"shared": True}, {}, {"inference_only": True}])
@pytest.mark.parametrize("encoder", ["mlp", "lstm"])
def test_actor_critic_encoders_agree(encoder, form):
    inner = example_policy(encoder, "dummy").subpolicy_for().scorers[0].config.encoder
    config = models.ActorCriticConfig(encoder=inner, **form)
    inputs = random_inputs(config.input_specs, (2, 3), inner)
    state = random_inputs(config.state_specs, (2,), inner)
    assert_agree(*carried(config), inputs, state)


def test_a_wrong_shape_is_named():
    config = make_config(make_coding())
    with pytest.raises(models.SpecError, match=r"'numbers' has shape \(4, 2\), but \(4, 1\)"):
        config.build("torch")({"numbers": torch.zeros(4, 2)})


def test_the_seed_fixes_the_weights_and_leaves_other_draws_alone():
    config, before = make_config(make_coding()), torch.get_rng_state()
    first, again, other = (config.build("torch", seed).head.output.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_to_torch_follows_the_acting_rule():
    policy = mix(
        [(0.25, fixed_policy([3, 0, 0])), (0.75, fixed_policy(np.log([1, 5, 3]), sample=True))]
    )
    module = policy.with_rule(explore=0.2).to_torch()
    outputs, _ = module(module.encode([{"x": 1}]), allowed=torch.tensor([[True, False, True]]))
    # 0.8 * (0.25 * 1 + 0.75 * 1/4) + 0.2 / 2
    assert outputs["probabilities"].tolist() == [pytest.approx([0.45, 0, 0.55])]


def test_to_torch_gives_continuous_actions_in_the_logs_units():
    policy = example_policy("mlp", "initial", PRICES).with_rule(sample=False)
    rows, module = example_rows(policy), policy.to_torch()
    prices = module(module.encode(rows))[0]["action"][:, 0].tolist()
    assert prices == pytest.approx([row["offer"] for row in policy.act(rows)], abs=1e-3)


def test_an_encoder_without_a_pytorch_build_says_what_to_define():
    class Bare(models.EncoderConfig):
        kind: str = "bare"

    with pytest.raises(OptionError, match="define build_torch"):
        Bare().build("torch")
