import csv
import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest

import backtrail as bt
from tests.policy.examples import PLAN, PRICES, X, example_policy, fixed_policy

QUICK = {"updates": 400, "hidden": (32,), "set": {"learning_rate": 3e-3}}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def act(cli, tmp_path):
    """Acts on the text of a CSV file. Gives the command's outcome and the rows that it wrote."""

    def run(policy, text, *flags):
        policy.save("policy")
        (tmp_path / "rows.csv").write_text(text)
        outcome = cli("act", "policy", "rows.csv", "--out", "out.csv", *flags)
        written = (tmp_path / "out.csv").read_text() if outcome.status == 0 else ""
        return outcome, list(csv.DictReader(written.splitlines()))

    return run


@pytest.fixture(scope="module")
def threshold_policy():
    rng = np.random.default_rng(0)
    x, action = rng.uniform(1000, 1010, 2000), rng.choice(["hi", "lo"], 2000)
    log = {"x": x, "action": action, "reward": ((action == "hi") == (x > 1005)) * 1.0}
    return bt.train(bt.read(log), algorithm="dqn", **QUICK)


def test_the_rows_come_back_as_they_were_spelled_with_the_contracts_columns(act):
    text = 'id,x,offer,propensity,note\n007,1.50,c,0.250,"a, b"\n8,1e3,c,1.0,\n'
    outcome, rows = act(fixed_policy([0, 1, 0]), text)
    assert "2 decisions" in outcome.out
    assert list(rows[0]) == [
        "id",
        "x",
        "logged_offer",
        "logged_propensity",
        "note",
        "offer",
        "propensity",
    ]
    assert [list(row.values()) for row in rows] == [
        ["007", "1.50", "c", "0.250", "a, b", "b", "1"],
        ["8", "1e3", "c", "1.0", "", "b", "1"],
    ]


def test_plain_cells_gain_no_quotes(act, tmp_path):
    act(fixed_policy([0, 1, 0]), "id,x\n007,-1.50\n")
    assert (tmp_path / "out.csv").read_text() == "id,x,offer,propensity\n007,-1.50,b,1\n"


def test_flags_override_the_rule_and_the_seed_fixes_the_draws(act):
    policy, text = fixed_policy(np.log([1, 1, 2])), "x\n" + "1\n" * 40
    flags = ("--sample", "--explore", "0.3", "--probabilities", "--seed")
    first, again, other = (act(policy, text, *flags, seed)[1] for seed in (1, 1, 2))
    assert first == again != other
    assert float(first[0]["p_c"]) == pytest.approx(0.7 / 2 + 0.1)
    assert all(row["propensity"] == row[f"p_{row['offer']}"] for row in first)
    stored = policy.with_rule(sample=True, explore=0.5)
    assert {row["offer"] for row in act(stored, text, "--greedy", "--explore", 0)[1]} == {"c"}


def test_roles_can_be_overridden(act):
    text = "amount,open\n1,a|c\n"
    flags = ("--features", "amount", "--allowed", "open", "--action", "pick", "--propensity", "p")
    _, rows = act(fixed_policy([2, 100, 6]), text, *flags)
    assert rows == [{"amount": "1", "open": "a|c", "pick": "c", "p": "1"}]


def test_unseen_category_is_reported(act):
    outcome, rows = act(
        fixed_policy([0, 1, 0], features=(PLAN,)), "plan\nfree\ntrial\nstudent\n", "--json"
    )
    assert [row["offer"] for row in rows] == ["b"] * 3
    assert (outcome.json["unseen"], outcome.json["actions"]) == (2, {"a": 0, "b": 3, "c": 0})
    assert "2 unseen values" in outcome.err


def test_formulas_are_escaped_unless_asked_not_to_be(act):
    policy, text = fixed_policy([0, 1, 0]), "x,note\n-1.5,=1+1\n"
    outcome, rows = act(policy, text)
    assert (rows[0]["x"], rows[0]["note"]) == ("-1.5", "'=1+1")
    assert "escaped 1 cell" in outcome.err
    assert act(policy, text, "--no-escape")[1][0]["note"] == "=1+1"


def test_a_deterministic_continuous_action_has_a_null_propensity(act, cli):
    assert act(fixed_policy([0], PRICES), "x\n1.5\n")[1] == [
        {"x": "1.5", "offer": "400", "propensity": ""}
    ]
    cli("act", "policy", "rows.csv", "--out", "out.parquet")
    assert pq.read_table("out.parquet").to_pylist() == [
        {"x": 1.5, "offer": 400, "propensity": None}
    ]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("x\n1\nsoon\n", (), "column 'x'"),
        ("xx\n1\n", (), "Did you mean 'xx'"),
        ("x,allowed\n1,a\n1,z\n", (), "none of the policy's actions"),
        ("x\n1\n", ("--explore", 2), "0..1"),
        ("1.5,2\n", (), "no rows"),
    ],
)
def test_bad_input_gets_a_message_and_no_file(act, tmp_path, text, flags, message):
    outcome, _ = act(fixed_policy([0, 1, 0], features=(X,)), text, *flags)
    assert outcome.status == 2
    assert message in outcome.err
    assert not (tmp_path / "out.csv").exists()


def test_one_absent_feature_among_several_is_an_error(act):
    outcome, _ = act(fixed_policy([0, 1, 0], features=(X, PLAN)), "x,plans\n1,basic\n")
    assert outcome.status == 2
    assert "needs the feature 'plan'" in outcome.err


def test_a_row_with_an_ambiguous_comma_is_refused():
    parser = fixed_policy([0, 1, 0]).agents.parsers["default"]
    read = [parser.values([{"x": text}])[0]["x"] for text in ("12,5", "1.250,00 €", "1,250.5")]
    assert read == [12.5, 1250, 1250.5]
    with pytest.raises(bt.BacktrailError, match=r"'x'.*decimal comma or a thousands comma"):
        fixed_policy([0, 1, 0], features=(X,)).act({"x": "1,250"})


def test_a_header_without_rows_gives_a_header_without_rows(act, cli, tmp_path):
    outcome, _ = act(fixed_policy([0, 1, 0], features=(X,)), "note;x\n", "--json")
    assert outcome.json["rows"] == 0
    assert (tmp_path / "out.csv").read_text() == "note,x,offer,propensity\n"
    for source, out in [
        ("rows.csv", "a.xlsx"),
        ("a.xlsx", "b.parquet"),
        ("b.parquet", "c.parquet"),
    ]:
        assert cli("act", "policy", source, "--out", out, "--probabilities").status == 0
    written = pq.read_table("c.parquet")
    assert written.num_rows == 0
    assert written.column_names[-5:] == ["offer", "propensity", "p_a", "p_b", "p_c"]


def test_decisions_replace_earlier_ones_but_not_their_input_or_a_log(act, cli, tmp_path):
    log, policy = "x,offer,spend,propensity\n1,a,5,0.5\n", fixed_policy([0, 1, 0], features=(X,))
    roles = policy.read_options.replace(reward="spend")
    for flags in [("--probabilities",), (), ()]:
        assert act(policy.replace(read_options=roles), log, *flags)[0].status == 0
    (tmp_path / "log.csv").write_text(log)
    for name, reason in [("rows.csv", "being read"), ("log.csv", "actions and rewards")]:
        outcome = cli("act", "policy", "rows.csv", "--out", name)
        assert outcome.status == 2
        assert reason in outcome.err
        assert (tmp_path / name).read_text() == log


def test_a_project_given_as_a_policy_is_pointed_to_its_live_one(cli, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/backtrail.toml").write_text("[logs]")
    assert "live policy is shop/current" in cli("export", "shop", "--onnx", "shop.onnx").err


def test_export_writes_a_file_and_replaces_nothing_else(cli):
    example_policy("gru", "dummy").save("policy")
    described = cli("export", "policy", "--onnx", "policy.onnx", "--mask", "--json").json
    taken = [given.name for given in onnxruntime.InferenceSession("policy.onnx").get_inputs()]
    assert taken[-3:] == list(described["inputs"]) == ["allowed", "state", "previous_action"]
    for target in ("policy", "policy/policy.json"):
        assert cli("export", "policy", "--onnx", target).status == 2
    assert bt.load("policy").has_memory


@pytest.mark.parametrize("labels", [["0", "2", "3"], ["007", "7", "NA"]])
def test_action_labels(act, tmp_path, labels):
    lines = [f"{i % 3},{labels[i % 3]},0" for i in range(300)]
    (tmp_path / "log.csv").write_text("x,action,reward\n" + "\n".join(lines))
    policy = bt.train(bt.read("log.csv"), algorithm="bc", **QUICK)
    assert [row["action"] for row in act(policy, "x\n0\n1\n2\n")[1]] == labels
    assert {
        row["action"] for row in act(policy, "x\n" + "0\n" * 60, "--explore", 1, "--seed", 0)[1]
    } == set(labels)


def test_scaler_saved(threshold_policy):
    threshold_policy.save("policy")
    script = """if True:
        import json, backtrail as bt
        policy, rows = bt.load("policy"), [{"x": 1001}, {"x": 1009}]
        sampled = policy.with_rule(sample=True).act(rows, probabilities=True)
        print(json.dumps([[policy.act(row) for row in rows], policy.act(rows), sampled]))
    """
    alone, together, sampled = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert [row["action"] for row in alone + together] == ["lo", "hi"] * 2
    before = threshold_policy.with_rule(sample=True).act({"x": [1001, 1009]}, probabilities=True)
    assert [row["p_hi"] for row in sampled] == pytest.approx(before["p_hi"], abs=1e-5)


def test_onnx_batch(threshold_policy):
    x = np.random.default_rng(0).uniform(1000, 1010, 500)
    log = {"x": x, "action": np.round(300 + 20 * (x - 1000)), "reward": x * 0}
    prices = bt.train(bt.read(log, action_kind="continuous"), algorithm="bc", **QUICK)
    for policy in (threshold_policy, prices):
        policy.export_onnx("policy.onnx")
        session = onnxruntime.InferenceSession("policy.onnx")
        for size in (1, 7, 33):
            (action,) = session.run(["action"], {"x": np.float32(x[:size])})
            expected = policy.act({"x": x[:size]})["action"].tolist()
            assert action.tolist() == (
                pytest.approx(expected, abs=0.01) if policy is prices else expected
            )
        assert len(set(expected)) > 1
