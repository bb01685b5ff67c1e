import json
import math

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from scipy import stats

from backtrail.policy import Policy, Regression, mix
from backtrail.regression import AdditiveModel, Forest
from backtrail.spec import CompositeActions, DiscreteActions, Feature, PolicyError
from tests.policy.examples import (
    ENCODERS,
    LABELS,
    PLACE,
    PRICES,
    ROLES,
    TABULAR,
    WEIGHTS,
    X,
    chances,
    example_policy,
    example_rows,
    fixed_policy,
    make_coding,
    make_config,
    onnx_chances,
    onnx_feed,
    policy_of,
)
from tests.policy.plugin import GatedConfig


@pytest.fixture
def export(tmp_path):
    """Gives a function from inputs to named outputs, with the runtime's session as `.session`."""

    def exported(policy, **options):
        policy.export_onnx(tmp_path / "policy.onnx", **options)
        onnxruntime.set_seed(0)
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

        def run(rows, **more):
            answers = session.run(None, onnx_feed(session, rows) | more)
            return {
                output.name: answer
                for output, answer in zip(session.get_outputs(), answers, strict=True)
            }

        run.session = session
        return run

    return exported


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("encoder", ENCODERS)
def test_act_and_onnx_runtime_agree(encoder, weights, tmp_path):
    policy = example_policy(encoder, weights)
    rows = example_rows(policy)
    policy.export_onnx(tmp_path / "policy.onnx")
    expected = chances(policy.act(rows, probabilities=True))
    np.testing.assert_allclose(onnx_chances(tmp_path / "policy.onnx", rows), expected, atol=1e-5)
    assert weights == "dummy" or expected.std(axis=0).min() > 1e-3


def test_a_batch_of_states_moves_as_each_would_alone(export):
    policy = example_policy("lstm")
    rows, run = example_rows(policy, lengths=(2,) * 5), export(policy)
    first = run(rows[::2], state=np.zeros((5, 12), np.float32))
    second = run(rows[1::2], state=first["next_state"])
    expected = chances(policy.act(rows, probabilities=True))
    np.testing.assert_allclose(second["probabilities"], expected[1::2], atol=1e-5)


def test_a_previous_continuous_action_is_given_in_the_logs_units(export):
    policy = example_policy("stack", "initial", PRICES).with_rule(sample=False)
    rows, run = example_rows(policy, lengths=(3,)), export(policy)
    state, action, reward = np.zeros((1, 14), np.float32), math.nan, 0
    for row, answer in zip(rows, policy.act(rows), strict=True):
        earlier = {"previous_action": np.float32([action]), "previous_reward": np.float32([reward])}
        found = run([row], state=state, **earlier)
        assert found["action"] == pytest.approx([answer["offer"]], abs=0.01)
        assert np.isnan(found["propensity"]).all()
        state, action, reward = found["next_state"], row["offer"], row["spend"]


def test_the_file_says_what_it_takes_and_gives(export):
    policy = example_policy("mlp", "initial")
    session = export(policy).session
    assert [(i.name, i.type, i.shape) for i in session.get_inputs()] == [
        ("x", "tensor(float)", ["batch"]),
        ("member", "tensor(float)", ["batch"]),
        ("place", "tensor(float)", ["batch", 2]),
        ("plan", "tensor(string)", ["batch"]),
        ("town", "tensor(string)", ["batch"]),
    ]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == ["a", "b", "c"]
    assert metadata["policy_version"] == policy.version


def test_a_feature_that_float32_would_blur_is_a_double(export):
    coding = make_coding(centre=1.7e9, scale=3.0)
    config = make_config(coding)
    policy = policy_of(coding, config, config.build(), sample=True)
    rows, run = [{"x": 1.7e9 + offset} for offset in (-4, 0.5, 1e30)], export(policy)
    assert run.session.get_inputs()[0].type == "tensor(double)"
    np.testing.assert_allclose(
        run(rows)["probabilities"], chances(policy.act(rows, probabilities=True)), atol=1e-5
    )


@pytest.mark.parametrize(
    "labels", [("007", "7", "NA"), (0, 2, 3), (False, True), (0.1, 2), ((1, 0), (1, 5))]
)
def test_labels_keep_their_type(export, labels):
    policy = fixed_policy([0, 1, 0][: len(labels)], DiscreteActions(labels=labels))
    (found,) = export(policy)([{"x": 0}])["action"].tolist()
    assert (
        found
        == policy.act({"x": 0})["offer"]
        == (list(labels[1]) if labels[1] == (1, 5) else labels[1])
    )


def test_the_stored_rule_and_the_mask_decide_the_draws(export):
    mixed = mix(
        [(0.25, fixed_policy([3, 9, 0])), (0.75, fixed_policy(np.log([1, 5, 3]), sample=True))]
    )
    run = export(mixed.with_rule(explore=0.2), mask=True)
    found = run([{"x": 0}] * 4000, allowed=np.tile([True, False, True], (4000, 1)))
    # 0.8 * (0.25 * 1 + 0.75 * 1/4) + 0.2 / 2
    assert found["probabilities"][0] == pytest.approx([0.45, 0, 0.55])
    assert set(found["action"]) == {"a", "c"}
    assert (found["action"] == "a").mean() == pytest.approx(0.45, abs=0.04)
    assert found["propensity"] == pytest.approx(np.where(found["action"] == "a", 0.45, 0.55))
    with pytest.raises(InvalidArgument, match="allows none"):
        run([{"x": 0}], allowed=np.zeros((1, 3), bool))


def test_noise_follows_its_reported_density(export):
    parts = [
        (0.3, fixed_policy([0.5], PRICES)),
        (0.7, fixed_policy([-0.5], PRICES, log_std=math.log(0.3), sample=True)),
    ]
    found = export(mix(parts).with_rule(explore=0.4))([{"x": 0}] * 3000)
    high, low = stats.truncnorm(-150 / 40, 50 / 40, 450, 40), stats.truncnorm(-1, 3, 350, 50)
    price = found["action"]
    assert found["propensity"] == pytest.approx(
        0.3 * high.pdf(price) + 0.7 * low.pdf(price), rel=1e-3
    )
    assert stats.kstest(price, lambda x: 0.3 * high.cdf(x) + 0.7 * low.cdf(x)).pvalue > 1e-4


@pytest.mark.parametrize("spaces", [(LABELS, PRICES), (LABELS, LABELS)])
def test_composite_actions_agree(export, spaces):
    coding = make_coding(actions=CompositeActions(spaces=spaces, parts=("kind", "rest")))
    config = make_config(coding)
    policy = policy_of(coding, config, config.build(), sample=True, explore=0.1)
    rows = [{"x": x / 4} for x in range(40)]
    found, subpolicy = export(policy)(rows), policy.subpolicy_for()
    exact, _ = subpolicy.distribution(policy.agents.parsers["default"].encode(rows), {})
    assert found["propensity"] == pytest.approx(exact.propensity_of(found["action"]), rel=1e-3)
    assert found["action.kind"].tolist() == ["abc"[int(place)] for place in found["action"][:, 0]]


def test_each_row_goes_to_its_agents_network(export):
    subpolicies = {
        "left": fixed_policy([0, 1, 0], explore=0.3).subpolicy_for(),
        "right": fixed_policy([1, 0], DiscreteActions(labels=("d", "a")), (PLACE,)).subpolicy_for(),
    }
    run = export(
        Policy(subpolicies, {"p": "left", "q": "right"}, ROLES.replace(agent="who", allowed="open"))
    )
    rows = [{"x": 0, "place": [0, 0], "agent": agent} for agent in "qpq"]
    found = run(rows, allowed=np.array([[1, 1, 1, 1], [1, 1, 1, 0], [1, 0, 0, 0]], bool))
    np.testing.assert_allclose(
        found["probabilities"], [[0, 0, 0, 1], [0.1, 0.8, 0.1, 0], [1, 0, 0, 0]], atol=1e-6
    )
    assert found["action"][[0, 2]].tolist() == ["d", "a"]
    with pytest.raises(InvalidArgument, match="does not act for this agent"):
        run([rows[0] | {"agent": "r"}], allowed=np.ones((1, 4), bool))


def test_a_feature_keeps_a_name_that_an_output_would_have(export):
    run = export(fixed_policy([0, 1, 0], features=(X, Feature(name="action", kind="number"))))
    assert run([{"x": 0, "action": 1}])["action_"].tolist() == ["b"]


def test_a_users_encoder_exports_or_says_why_not(export, tmp_path):
    coding = make_coding(TABULAR)
    config = make_config(coding, GatedConfig(ordered=True))
    with pytest.raises(PolicyError, match="'sort'"):
        export(policy_of(coding, config, config.build()))
    assert not list(tmp_path.iterdir())
    config = make_config(coding, GatedConfig())
    policy = policy_of(coding, config, config.build(), sample=True)
    rows = example_rows(policy)
    np.testing.assert_allclose(
        export(policy)(rows)["probabilities"],
        chances(policy.act(rows, probabilities=True)),
        atol=1e-5,
    )


@pytest.mark.parametrize("lowest", [0.1, 1000.0, 1e9])
def test_a_value_that_is_a_trees_threshold_goes_the_same_way(lowest, tmp_path):
    prices = lowest + np.arange(200) / 100
    coding = make_coding(centre=lowest + 0.987, scale=0.577)
    first = 3 * np.arange(200)
    # Every threshold that a row is above turns the sign of its score.
    stumps = Forest(
        roots=first,
        column=np.zeros(600, int),
        threshold=np.repeat(coding.encode({"x": prices}, 200)["numbers"], 3),
        left=np.column_stack([first + 1, first + 1, first + 2]).ravel(),
        right=np.column_stack([first + 2, first + 1, first + 2]).ravel(),
        value=np.tile([0.0, 0, 1, 0, 0, -1], 100)[:, None],
        loadings=np.array([[0.0, 1, 0]]),
    )
    model = AdditiveModel(np.array([0.5, 0, 0]), np.zeros((1, 3)), (stumps,))
    Policy.of(coding, Regression(model)).export_onnx(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(["action"], onnx_feed(session, [{"x": x} for x in prices]))
    assert actions.tolist() == ["a", "b"] * 100
