import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import backtrail as bt
from backtrail.learners.rules.growing import Grower
from backtrail.learners.values import rows_by_policy
from backtrail.policy import Regression
from backtrail.spec import OptionError, TrainOptions
from benchmarks.signoff import segments

COSTS = {"none": 0, "mail": 0.1}


def shop(rows=4000, seed=0, noise=0):
    """Net of its cost, mail adds 1 for the young and takes 1 from the rest. Half are young."""
    rng = np.random.default_rng(seed)
    age, mailed = rng.integers(20, 60, rows), rng.random(rows) < 0.5
    return {f"z{place}": rng.normal(size=rows) for place in range(noise)} | {
        "age": age,
        "height": rng.normal(170, 10, rows),
        "region": rng.choice(["north", "south"], rows),
        "opened": mailed & (rng.random(rows) < 0.5),
        "action": np.where(mailed, "mail", "none"),
        "propensity": np.full(rows, 0.5),
        "reward": mailed * np.where(age < 40, 1.1, -0.9) + rng.normal(0, 0.5, rows),
    }


def read(table, **options):
    return bt.read(table, ignore="region,opened", action_cost=COSTS, **options)


def holds(interval, truth):
    return interval["low"] < truth < interval["high"]


def the_young(columns):
    return np.where(columns["age"] < 40, "mail", "none")


@pytest.fixture(scope="module")
def policy():
    return bt.train(read(shop()))


@pytest.fixture(scope="module")
def files(policy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    policy.save(folder / "policy")
    pyarrow.csv.write_csv(pa.table(shop(seed=1)), folder / "fresh.csv")
    return folder


def test_the_command_gives_the_contracts_json(cli, files):
    found = cli("explain", files / "policy", files / "fresh.csv", "--json").json
    assert [(rule["when"], rule["action"]) for rule in found["rules"]] == [
        ("age <= 39", "mail"),
        ("age > 39", "none"),
    ]
    assert found["rules"][0]["share"] == np.mean(shop(seed=1)["age"] < 40)
    assert holds(found["rules_gain"], 0.5) and found["kept"] == pytest.approx(1, abs=0.05)
    assert found["importance"] == pytest.approx({"age": 0.5, "height": 0}, abs=0.04)
    for column in ("age", "height"):
        own = [each for each in found["segments"] if each["column"] == column]
        assert sum(each["share"] for each in own) == pytest.approx(1)
        mean = sum(each["share"] * each["difference"]["estimate"] for each in own)
        assert mean == pytest.approx(found["difference"]["estimate"])


def test_the_command_prints_and_writes(cli, files):
    paths = ["--out", files / "rules", "--report", files / "page.html"]
    done = cli("explain", files / "policy", files / "fresh.csv", "--by", "region", *paths)
    assert "If age <= 39: mail (" in done.out and "north" in done.out
    assert "age &lt;= 39" in (files / "page.html").read_text(encoding="utf-8")
    table = shop(100, seed=2)
    assert list(bt.load(files / "rules").act(table)["action"]) == list(the_young(table))


def test_each_segment_has_its_own_gain():
    explanation = bt.explain("always:mail", read(shop()), by="age")
    youngest, *_, oldest = explanation.segments
    assert youngest["value"] in ("up to 29", "up to 30") and oldest["value"].startswith("over ")
    assert holds(youngest["difference"], 0.5) and holds(oldest["difference"], -0.5)
    assert explanation.rules == [{"when": "always", "action": "mail", "share": 1}]


def test_gains_are_in_the_users_sign():
    table = shop()
    logs = read(table | {"reward": -table["reward"]}, minimise=True)
    explanation = bt.explain(the_young, logs, by="age")
    assert holds(explanation.rules_gain.to_dict(), -0.5)
    assert holds(explanation.segments[0]["difference"], -0.5)


def test_a_column_from_after_the_decision_gets_no_estimate(policy):
    found = bt.explain(policy, shop(seed=1), by="opened").to_dict()
    assert [each["difference"]["estimate"] for each in found["segments"]] == [None, None]
    assert "'opened'" in found["notes"][0]


def test_on_the_training_log_noise_does_not_pass_for_a_gain():
    rng = np.random.default_rng(0)
    log = {f"x{place}": rng.normal(size=600) for place in range(6)}
    log |= {"action": rng.integers(2, size=600), "reward": rng.normal(size=600)}
    logs = bt.read(log, propensity="uniform")
    policy = bt.train(logs, algorithm="linear", limit="share:1<=1")  # A limit gives it stages.
    # It is made to have learned these rows by heart. Its stages have not.
    rows = next(rows_by_policy(logs, TrainOptions()))[2]
    tree = Grower(rows, 4).grow(np.eye(2)[log["action"]] * log["reward"][:, None])
    overfitted = policy.replace(subpolicies=bt.Policy.of(rows.coding, Regression(tree)).subpolicies)
    assert bt.explain(bt.Policy(overfitted.subpolicies), logs, depth=4).rules_gain.low > 0
    explanation = bt.explain(overfitted, logs, depth=4)
    assert holds(explanation.rules_gain.to_dict(), 0)
    assert any("stage" in note for note in explanation.to_dict()["notes"])
    assert bt.evaluate(explanation.policy, logs).difference == explanation.rules_gain


def test_segments_describe_the_policy_where_its_stages_act_otherwise(policy):
    table = shop()
    mail_all = bt.train(read(table | {"reward": table["action"] == "mail"}), algorithm="constant")
    found = bt.explain(
        policy.replace(subpolicies=mail_all.subpolicies), read(table), by="age"
    ).to_dict()
    assert holds(found["segments"][-1]["difference"], -0.5)
    assert any("acts otherwise than its stages" in note for note in found["notes"])


def test_a_policy_without_stages_shows_no_gain_on_its_own_log(tmp_path):
    logs = read(shop())
    explanation = bt.explain(
        bt.train(logs, algorithm="linear"), logs, report=tmp_path / "page.html"
    )
    assert [rule["action"] for rule in explanation.rules] == ["mail", "none"]
    gains = [explanation.rules_gain.to_dict(), *(x["difference"] for x in explanation.segments)]
    assert {gain["estimate"] for gain in gains} == {None}
    assert bt.evaluate(explanation.policy, logs).diagnostics["episodes"] == 0


def test_searched_segments_are_measured_on_other_users():
    logs = read(shop(noise=10))
    searched, asked = (bt.explain("always:mail", logs, by=by) for by in ((), "age"))
    found = [each for each in searched.segments if each["column"] == "age"]
    assert [each["value"] for each in found] == [each["value"] for each in asked.segments]
    widths = [
        x["difference"]["high"] - x["difference"]["low"] for x in (found[0], asked.segments[0])
    ]
    assert widths[0] / widths[1] == pytest.approx(np.sqrt(3 / 2), rel=0.1)


def test_segments_of_episodes_hold_the_truth():
    assert np.mean(np.concatenate([segments.episodes(seed) for seed in range(4)])) > 0.8


def test_rules_stand_for_themselves():
    rules = bt.train(read(shop()), algorithm="rules")
    found = bt.explain(rules, read(shop(seed=1))).to_dict()
    assert found["exact"] and found["rules_gain"] == found["difference"]


def test_the_budget_curve_rises_until_the_young_are_served(policy):
    budget = bt.evaluate(policy, read(shop(seed=1))).details()["budget"]
    spent = np.array([point["budget"] for point in budget["points"]])
    gains = [point["difference"]["estimate"] for point in budget["points"]]
    assert spent == pytest.approx(np.linspace(0, 0.1, 11), abs=0.002)
    assert gains == pytest.approx(np.minimum(spent, 0.1 - spent) * 10, abs=0.06)
    assert budget["policy"] == pytest.approx(0.05, abs=0.003)


def test_doses_and_actions_of_several_numbers():
    rng = np.random.default_rng(0)
    log = {"x": rng.integers(2, size=500), "reward": rng.normal(size=500)}
    one, two = (bt.read(log | {"action": rng.uniform(0, 9, size)}) for size in (500, (500, 2)))
    rules = bt.explain(lambda columns: 2.0 + 5 * columns["x"], one).rules
    assert {rule["when"]: rule["action"] for rule in rules} == {"x is 0": 2, "x is 1": 7}
    assert bt.explain("uniform", two).rules == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--by", "regoin"], "region"),
        (["--by", "reward"], "known before the decision"),
        (["--depth", "0"], "--depth"),
        (["--report", "page.pdf"], ".html"),
    ],
)
def test_bad_input_names_the_fix(cli, files, flags, words):
    done = cli("explain", files / "policy", files / "fresh.csv", *flags)
    assert done.status == 2 and words in done.err


def test_the_rules_never_replace_the_policy(files):
    with pytest.raises(OptionError, match="another folder"):
        bt.explain(files / "policy", files / "fresh.csv", out=files / "policy")
