import datetime
import warnings

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from backtrail.coding import UNKNOWN
from backtrail.policy import Policy, RowError, compiled
from backtrail.policy.labels import json_actions
from backtrail.spec import (
    BacktrailWarning,
    ContinuousActions,
    DiscreteActions,
    Feature,
    LogError,
    OptionError,
)
from tests.policy.examples import (
    PLACE,
    PLAN,
    PRICES,
    ROLES,
    chances,
    example_policy,
    example_rows,
    fixed_policy,
    random_inputs,
)

ROW = {"x": 1.5, "member": True, "place": [1, 2], "plan": "paid", "town": "t3"}


@pytest.fixture
def policy():
    return example_policy("mlp")


def columns_of(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch, dict])
def test_every_kind_of_table_comes_back_as_that_kind_with_the_same_answers(policy, make):
    rows = example_rows(policy)
    expected, given = policy.act(rows, probabilities=True, seed=3), make(columns_of(rows))
    acted = policy.act(given, probabilities=True, seed=3)
    assert type(acted) is type(given)
    assert list(getattr(acted, "column_names", None) or getattr(acted, "columns", acted)) == [
        *("user", "step", "x", "member", "place", "plan", "town", "logged_offer", "spend"),
        *("offer", "propensity", "p_a", "p_b", "p_c"),
    ]
    assert np.asarray(acted["offer"]).tolist() == [row["offer"] for row in expected]
    assert np.asarray(acted["logged_offer"]).tolist() == [row["offer"] for row in rows]
    np.testing.assert_allclose(acted["p_b"], chances(expected)[:, 1], atol=1e-6)


def test_a_frame_keeps_its_index_and_is_left_unchanged(policy):
    frame = pd.DataFrame(example_rows(policy), index=list("hgfedcba"))
    before = frame.copy()
    assert policy.act(frame).index.tolist() == list("hgfedcba")
    pd.testing.assert_frame_equal(frame, before)


def test_no_rows_give_no_decisions(policy):
    assert policy.act([]) == []
    empty = policy.act(pd.DataFrame([ROW])[:0])
    assert (len(empty), list(empty)[-2:]) == (0, ["offer", "propensity"])


def test_a_row_gets_the_same_answer_alone_and_in_any_batch(policy):
    rows = example_rows(policy, lengths=[1100])
    together = chances(policy.act(rows, probabilities=True))
    for count in (1, 2, 7, 33, 300):
        alone = chances(policy.act(rows[-count:], probabilities=True))
        np.testing.assert_allclose(alone, together[-count:], atol=1e-6)
    as_arrays = policy.act(
        {k: np.array(v) for k, v in columns_of(rows).items()}, probabilities=True
    )
    np.testing.assert_allclose(as_arrays["p_a"], together[:, 0], atol=1e-6)


def test_few_shapes_are_compiled_and_equal_networks_share_them(monkeypatch):
    traced, step = [], compiled.step

    def counting(actor, recurrent, inputs, *rest):
        traced.append(len(inputs["numbers"]))
        return step(actor, recurrent, inputs, *rest)

    monkeypatch.setattr(compiled, "step", counting)
    for count in range(2, 90, 7):
        policy = fixed_policy([count, 0], DiscreteActions(labels=(0, 1)), (PLACE,))
        policy.subpolicy_for().scorers[0]._in_numpy = None  # As for an encoder of the user's.
        policy.act([ROW] * count)
    assert sorted(traced) == [1, 16, 256]


def test_one_row_and_columns_of_one_row_are_told_apart():
    policy = fixed_policy([0, 1, 0], features=(PLACE,))
    for vector in ([1, 2], np.ones(2)):
        assert policy.act({"place": vector})["offer"] == "b"
    for column in ([[1, 2]], np.ones((1, 2)), [[1, 2], None], np.ones((2, 2))):
        assert policy.act({"place": column})["offer"].tolist() == ["b"] * len(column)


def test_unseen_category():
    policy = example_policy("embedding")
    rows = [{"plan": plan, "town": "t1"} for plan in ("free", "trial", "student", "paid", None)]
    with pytest.warns(BacktrailWarning, match=r"2 unseen values \(2 in 'plan'\)"):
        free, trial, student, paid, missing = chances(policy.act(rows, probabilities=True))
    assert trial == pytest.approx(student)
    assert all(trial != pytest.approx(other) for other in (free, paid, missing))
    assert policy.agents.parsers["default"].encode(rows)["categories"][1, 0] == UNKNOWN


@pytest.mark.parametrize(
    "spelling",
    [
        {"x": "1.5", "member": "Yes", "place": "[1, 2]"},
        {"x": "$1.50", "member": 1, "place": (1.0, "2")},
        {"x": np.float32(1.5), "member": "T", "place": np.array([[1], [2]])},
        {"x": datetime.datetime(1970, 1, 1, 0, 0, 1, 500_000), "member": np.True_},
    ],
)
def test_a_row_may_be_spelled_as_logs_spell_it(policy, spelling):
    encode = policy.agents.parsers["default"].encode
    # (value - 0.5) / 2, and then the flag that x is present.
    assert encode([ROW | spelling])["numbers"].tolist() == [[0.5, 0.25, 0.25, 0.75, 0]]


def test_missing_values_and_nested_names():
    names = ("obs.cart.0", "obs.cart.1", "obs.a.b")
    features = tuple(Feature(name=name, kind="number") for name in names)
    encode = fixed_policy([1, 0, 0], features=features).agents.parsers["default"].encode
    rows = [
        {"obs": {"cart": [2.5, 4.5], "a.b": "N/A"}},
        {"obs.cart.0": None, "obs.cart.1": 1e30, "obs": {"a": {"b": 2.5}}},
        {"obs": None},
    ]
    assert encode(rows)["numbers"].tolist() == [[1, 2, 0, 0], [0, 20, 1, 1], [0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [
        ("x", "soon", "not a number"),
        ("x", float("inf"), "not a finite number"),
        ("x", 10**5000, "too large"),
        ("x", {"a": 1}, "an object is not a number"),
        ("member", 2, "not a flag"),
        ("place", [1, 2, 3], "does not have 2 values"),
        ("place", [10**400, -(10**400)], "not a number"),
        ("place", 5, "does not have 2 values"),
        ("plan", ["free"], "not a category"),
        ("photo", [[1, 2], [3]], "does not have 90 values"),
        ("photo", [300] * 90, r"0\.\.255"),
        ("allowed", ["z"], "allows none of the policy's actions"),
        ("allowed", [], "allows none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_names_its_row_and_field(field, value, problem):
    good = ROW | {"photo": np.zeros((6, 5, 3), np.uint8)}
    with pytest.raises(RowError, match=f"Row 2, '{field}': .*{problem}") as caught:
        example_policy("combiner", "dummy").act([good, good | {field: value}])
    assert (caught.value.row, caught.value.field) == (1, field)


@pytest.mark.parametrize("make", [lambda row: row, lambda row: pd.DataFrame([row])])
def test_an_absent_feature_gets_the_closest_name(make):
    with pytest.raises(LogError, match="Did you mean 'plans'"):
        fixed_policy([1, 0, 0], features=(PLAN,)).act(make({"plans": "free"}))


@pytest.mark.parametrize("allowed", [["c", "a"], [1, 0, 1], "a|c", {"a": True, "b": False, "c": 1}])
def test_masks_are_lists_of_labels_or_of_flags(allowed):
    policy = fixed_policy([2, 100, 6], roles=ROLES.replace(allowed="open"))
    rows = [{"x": 0, "open": allowed}, {"x": 0, "open": None}]
    assert [answer["offer"] for answer in policy.act(rows)] == ["c", "b"]
    assert policy.act(pa.Table.from_pylist(rows[:1]))["offer"].to_pylist() == ["c"]


def test_a_mask_may_have_a_column_per_action():
    policy = fixed_policy([2, 100, 6], roles=ROLES.replace(allowed="open"))
    row = {"x": 0, "open.a": True, "open.b": False, "open.c": True}
    assert policy.act(row)["offer"] == policy.act(columns_of([row]))["offer"][0] == "c"


def test_a_mask_that_is_absent_or_names_strange_actions_is_reported():
    policy = fixed_policy([2, 100, 6], roles=ROLES.replace(allowed="open"))
    with pytest.warns(BacktrailWarning, match="does not have, and never takes: z"):
        assert policy.act({"x": 0, "open": ["a", "z"]})["offer"] == "a"
    for rows in ({"x": 0}, pa.table({"x": [0]})):
        with pytest.warns(BacktrailWarning, match="every action is allowed"):
            policy.act(rows)


@pytest.mark.parametrize(
    ("actions", "outputs", "roles", "expected", "as_json"),
    [
        (
            DiscreteActions(labels=(("x", 1), ("y", 2)), parts=("kind", "size")),
            [0, 1],
            "kind,size",
            {"kind": "y", "size": 2},
            None,
        ),
        (DiscreteActions(labels=((0, 1), (1, 2))), [0, 1], "offer", {"offer": [1, 2]}, [1, 2]),
        (
            ContinuousActions(low=(0, 2), high=(2, 6), shape=(2,), parts=("a", "b")),
            [0, 0],
            "a,b",
            {"a": 1, "b": 4},
            None,
        ),
        (
            ContinuousActions(low=(0, 2), high=(2, 6), shape=(2,)),
            [0, 0],
            "offer",
            {"offer": [1, 4]},
            [1, 4],
        ),
        (ContinuousActions(low=(0,), high=(2,), shape=(1,)), [0], "offer", {"offer": [1]}, [1]),
    ],
)
def test_actions_of_several_parts_keep_the_logs_shape(actions, outputs, roles, expected, as_json):
    policy = fixed_policy(outputs, actions, roles=ROLES.replace(action=roles))
    expected = {"x": 0} | expected | {"propensity": 1 if actions.kind == "discrete" else None}
    assert policy.act({"x": 0}) == expected
    assert policy.act(pa.table({"x": [0]})).to_pylist() == [expected]
    column = np.array(
        [1] if actions.kind == "discrete" else [np.hstack(list(expected.values())[1:-1])]
    )
    assert json_actions(actions)(column) == [
        as_json or {part: expected[part] for part in actions.parts}
    ]


def test_continuous_actions_have_no_probabilities():
    with pytest.raises(OptionError, match="continuous"):
        fixed_policy([0], PRICES).act({"x": 0}, probabilities=True)


def test_acting_on_its_own_output_loses_no_column():
    policy = fixed_policy([0, 1, 0])
    twice = policy.act(policy.act({"x": 0, "offer": "c"}))
    assert [twice[name] for name in ("logged_logged_offer", "logged_offer", "offer")] == list("cbb")


def test_histories_are_put_in_order_and_kept_apart():
    policy = example_policy("gru")
    rows = example_rows(policy)
    expected = chances(policy.act(rows, probabilities=True))
    order = np.random.default_rng(0).permutation(len(rows))
    shuffled = policy.act([rows[i] for i in order], probabilities=True)
    np.testing.assert_allclose(chances(shuffled), expected[order], atol=1e-6)
    alone = chances([policy.act(row, probabilities=True) for row in rows])
    assert np.isclose(alone, expected, atol=1e-6).all(axis=1).tolist() == [
        row["step"] == 0 for row in rows
    ]


@pytest.mark.parametrize("encoder", ["stack", "gru"])
def test_history_has_the_logged_actions_and_else_its_own(encoder):
    policy = example_policy(encoder)
    logged = example_rows(policy, lengths=(6, 5))
    partly = [row | {"offer": row["offer"] if row["step"] == 1 else None} for row in logged]
    acted = policy.act(partly, probabilities=True, seed=0)
    filled = [
        row | {"offer": row["offer"] or own["offer"]}
        for row, own in zip(partly, acted, strict=True)
    ]
    np.testing.assert_allclose(
        chances(acted), chances(policy.act(filled, probabilities=True)), atol=1e-6
    )
    assert not np.allclose(
        chances(acted), chances(policy.act(logged, probabilities=True)), atol=1e-4
    )


def test_an_end_flag_starts_the_memory_afresh():
    policy = example_policy("lstm")
    rows = [ROW | {"user": 1, "step": step, "terminated": step == 1} for step in range(3)]
    first, second, third = chances(policy.act(rows, probabilities=True))
    assert third == pytest.approx(first)
    assert second != pytest.approx(first)


def test_a_policy_with_memory_needs_the_episode_column():
    with pytest.raises(LogError, match="no column 'user'"):
        example_policy("lstm").act([ROW, ROW])


@pytest.mark.parametrize("make", [list, pa.Table.from_pylist])
def test_each_row_goes_to_its_agents_network(make):
    subpolicies = {
        "left": fixed_policy([0, 1], DiscreteActions(labels=("b", "c"))).subpolicy_for(),
        "right": fixed_policy([1, 0], DiscreteActions(labels=("a", "b")), (PLACE,)).subpolicy_for(),
    }
    policy = Policy(
        subpolicies, {"p": "left", "7": "right"}, ROLES.replace(agent="who", allowed="open")
    )
    rows = [
        {"who": "7", "x": None, "place": [0, 0], "open": [True, True, False]},
        {"who": "p", "x": 1, "place": None, "open": [False, True, True]},
        {"who": "7", "x": None, "place": [0, 0], "open": [False, True, False]},
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        acted = policy.act(make(rows), probabilities=True)
    answers = acted if make is list else acted.to_pylist()
    assert [answer["offer"] for answer in answers] == ["a", "c", "b"]
    assert chances(answers).tolist() == [[1, 0, 0], [0, 0, 1], [0, 1, 0]]
    with pytest.raises(LogError, match="does not act for the agent 'r'"):
        policy.act(make([rows[0] | {"who": "r"}]))


def test_each_agent_has_a_memory_of_its_own():
    alone = {"left": example_policy("gru"), "right": example_policy("lstm")}
    subpolicies = {name: policy.subpolicy_for() for name, policy in alone.items()}
    team = Policy(subpolicies, {"p": "left", "q": "right"}, ROLES.replace(agent="who"))
    rows = example_rows(alone["left"])
    acted = team.act([row | {"who": who} for row in rows for who in "pq"], probabilities=True)
    for place, policy in enumerate(alone.values()):
        expected = chances(policy.act(rows, probabilities=True))
        np.testing.assert_allclose(chances(acted[place::2]), expected, atol=1e-6)


@pytest.mark.parametrize("encoder", ["mlp", "embedding", "stack", "gru", "lstm"])
def test_one_row_needs_no_compiling_and_gets_what_the_compiled_network_gives(encoder, monkeypatch):
    subpolicy = example_policy(encoder).subpolicy_for()
    config = subpolicy.scorers[0].config
    inputs = random_inputs(config.encoder.inputs.tensors, (5,), config.encoder)
    state = {name: values + 0.3 for name, values in subpolicy.initial_state(5).items()}
    allowed = np.tile([True, False, True], (5, 1))
    together = jax.jit(subpolicy.outputs)(inputs, state, allowed)
    monkeypatch.setattr(subpolicy.scorers[0]._compiled, "_run", None)
    alone = subpolicy.outputs(*jax.tree.map(lambda values: values[3:4], (inputs, state, allowed)))
    for one, every in zip(jax.tree.leaves(alone), jax.tree.leaves(together), strict=True):
        np.testing.assert_allclose(one, every[3:4], atol=1e-5, strict=True)


def test_episodes_whose_states_do_not_fit_together_take_turns(monkeypatch):
    policy = example_policy("gru")
    rows = example_rows(policy)
    expected = chances(policy.act(rows, probabilities=True))
    monkeypatch.setattr("backtrail.policy.history._SLAB_BYTES", 12)  # Two states of 24 bytes.
    np.testing.assert_allclose(chances(policy.act(rows, probabilities=True)), expected, atol=1e-6)
