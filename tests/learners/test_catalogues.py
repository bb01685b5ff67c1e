import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import backtrail as bt
from backtrail.learners import clone_logger
from backtrail.learners.catalogue import towers
from backtrail.learners.values import fit_values
from backtrail.spec import BacktrailWarning, OptionError, TrainOptions
from benchmarks.catalogue_logs import CATALOGUES, GAMMA


def small(name, rows=4000, actions=200, **changes):
    return replace(CATALOGUES[name].sized(actions=actions, rows=rows), **changes).draw(0)


def logs_of(world, seed=0, among="logged"):
    return bt.read(world.log(seed), action_table=world.table(among), **world.reading)


def share(policy, world, among="logged"):
    acting = policy.with_action_table(world.table(among))
    return world.share_of_gain(lambda rows: acting.act(rows)["item"].to_pylist(), among)


def shop(reward, rows=4000, items=200, seed=0):
    """Items with a `size` from -1 to 1, shown evenly. `reward` takes the log and the item's size."""
    rng, size = np.random.default_rng(seed), np.linspace(-1, 1, items)
    log = {"x": rng.normal(size=rows), "action": rng.integers(items, size=rows)}
    log["reward"] = reward(log, size[log["action"]]) + 0.3 * rng.normal(size=rows)
    return log, {"action": np.arange(items), "size": size}


def picks(policy, table, **columns):
    rows = {name: np.array(values) for name, values in columns.items()}
    return policy.act(rows, action_table=table)["action"].tolist()


@pytest.fixture(scope="module")
def auto():
    world = small("thresholds", rows=5000, strength=1.0)
    return world, bt.train(logs_of(world))


def test_auto_learns_a_catalogue_and_says_better(auto, tmp_path):
    world, policy = auto
    policy.save(tmp_path / "policy")
    loaded = bt.load(tmp_path / "policy")
    assert share(loaded, world) > 0.8 and share(loaded, world, "unseen") > 0.8
    assert policy.training["evaluation"]["verdict"] == "better" and len(loaded.stages) == 4
    kinds = {row["algorithm"] for row in policy.training["candidates"]}
    assert {"linear", "trees", "two towers"} <= kinds


def test_explain_says_which_kinds_of_action_go_to_which_rows(auto, tmp_path):
    world, policy = auto
    found = bt.explain(
        policy, world.log(1), action_table=world.table("all"), out=tmp_path / "rules"
    )
    said = " ".join(rule["picks"] for rule in found.rules)
    assert "high f0" in said or 'category "c' in said
    assert "f2" not in said and "f4" not in said
    assert found.importance["item.category"] > 0.8 > 0.3 > found.importance["item.f4"]
    assert found.importance["favourite"] > 0.7 > 0.3 > found.importance["x4"]
    assert share(bt.load(tmp_path / "rules"), world) > 0.3


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("no propensities", "linear"), ("candidates", "linear"), ("skewed logger", "trees")],
)
def test_each_learner_finds_most_of_the_gain(name, algorithm):
    world = small(name, strength=1.0)
    policy = bt.train(logs_of(world), algorithm=algorithm)
    assert share(policy, world) > 0.8 and share(policy, world, "unseen") > 0.75


def test_scores_are_in_the_rewards_units_and_a_constant_ignores_the_row():
    log, table = shop(lambda log, size: 1000 + 100 * size * (1 + 2 * log["x"]))
    logs = bt.read(log, action_table=table, propensity="uniform")
    new = {"action": [500, 501], "size": [-0.5, 0.5]}
    acted = bt.train(logs, algorithm="linear").act({"x": [1.0]}, action_table=new, scores=True)
    assert acted["score_501"][0] - acted["score_500"][0] == pytest.approx(300, rel=0.05)
    assert picks(bt.train(logs, algorithm="constant"), new, x=[-3.0, 3.0]) == [501, 501]


def test_minimise_and_weights():
    log, table = shop(lambda log, size: size * np.where(np.arange(len(size)) % 4, 1, -1))
    new = {"action": [500, 501], "size": [-0.5, 0.5]}
    cheapest = bt.train(bt.read(log, action_table=table, minimise=True), algorithm="constant")
    log["stands_for"] = np.where(np.arange(4000) % 4, 1, 10)
    weighted = bt.train(bt.read(log, action_table=table, weight="stands_for"), algorithm="constant")
    assert picks(cheapest, new, x=[0.0]) == picks(weighted, new, x=[0.0]) == [500]


def test_a_logger_that_saw_more_does_not_mislead():
    """Keen users, whom no feature shows, mostly get large items. Large items do harm."""
    rng, size = np.random.default_rng(0), np.linspace(-1, 1, 200)
    keen = rng.random(6000) < 0.5
    is_likely = rng.random(6000) < 0.8
    action = rng.integers(100, size=6000) + 100 * (keen == is_likely)
    log = {"x": rng.normal(size=6000), "action": action, "reward": 2 * keen - 0.5 * size[action]}
    log["propensity"] = np.where(is_likely, 0.008, 0.002)
    table = {"action": np.arange(200), "size": size}
    policy = bt.train(bt.read(log, action_table=table), algorithm="linear")
    assert picks(policy, {"action": [500, 501], "size": [-0.5, 0.5]}, x=[0.0]) == [500]
    assert picks(policy, table, x=[0.0])[0] < 50


def test_an_action_that_was_never_logged_does_not_win_on_noise():
    world = small("features say nothing")
    policy = bt.train(logs_of(world, among="all"), algorithm="linear")
    rows = world.log(1).slice(0, 500).drop_columns(["item", "reward", "propensity"])
    assert set(policy.act(rows)["item"].to_pylist()) <= set(world.labels[:200])
    assert share(policy, world) > 0.6


def test_a_hit_that_was_launched_later_and_then_nearly_always_shown():
    log, table = shop(lambda log, size: size * log["x"], rows=3000, items=151)
    later, greedy = np.arange(3000) >= 2000, np.arange(3000) % 20 > 0
    log["action"] = np.where(later & greedy, 150, log["action"] % 150)
    log["reward"] = np.where(later & greedy, log["reward"] + 5, log["reward"])
    log["propensity"] = np.where(later, np.where(greedy, 0.95, 0.05 / 150), 1 / 150)
    logs = bt.read(log | {"time": np.arange(3000)}, action_table=table)
    assert picks(bt.train(logs, algorithm="linear"), table, x=[-2.0, 2.0]) == [150, 150]


@pytest.mark.parametrize("items", [6, 150])
def test_an_action_has_slopes_of_its_own(items):
    log, table = shop(lambda log, size: log["x"] * (log["action"] % 2 * 2 - 1), items=items)
    policy = bt.train(bt.read(log, action_table=table, propensity="uniform"), algorithm="linear")
    assert [label % 2 for label in picks(policy, table, x=[-2.0, 2.0])] == [0, 1]


def test_a_match_of_many_brands_and_a_brands_own_effect():
    rng, brands = np.random.default_rng(0), np.array([f"b{n}" for n in range(100)])
    brand, liked, action = (
        np.arange(400) % 100,
        rng.integers(100, size=8000),
        rng.integers(400, size=8000),
    )
    reward = 3.0 * (liked == brand[action]) + (brand[action] % 3 == 0) + 0.3 * rng.normal(size=8000)
    log = {"liked": brands[liked], "action": action, "reward": reward}
    table = {"action": np.arange(400), "brand": brands[brand]}
    policy = bt.train(bt.read(log, action_table=table, propensity="uniform"), algorithm="linear")
    new = {"action": [500, 501, 502], "brand": ["b97", "b98", "b99"]}
    assert picks(policy, new, liked=["b97", "b98", "b5"]) == [500, 501, 502]


def test_an_items_own_effect_does_not_pass_to_its_brand():
    own = np.random.default_rng(1).normal(size=200)
    log, table = shop(lambda log, size: own[log["action"]])
    table["brand"] = np.array([f"b{n % 70}" for n in range(200)])
    policy = bt.train(bt.read(log, action_table=table), algorithm="constant")
    new = {"action": np.arange(500, 570), "size": np.zeros(70), "brand": table["brand"][:70]}
    acted = policy.act({"x": [0.0]}, action_table=new, scores=True)
    assert np.std([acted[f"score_{label}"][0] for label in new["action"]]) < 0.1


def test_a_towns_taste_and_a_vectors_product():
    rng = np.random.default_rng(2)
    town, taste, style = (
        rng.integers(80, size=4000),
        *(rng.normal(size=(n, 6)) for n in (4000, 200)),
    )
    log, table = shop(
        lambda log, size: size * (town % 2 * 4 - 2) + (taste * style[log["action"]]).sum(axis=1)
    )
    log |= {"town": np.char.add("t", town.astype(str)), "taste": taste}
    policy = bt.train(bt.read(log, action_table=table | {"style": style}), algorithm="linear")
    new = {
        "action": [1, 2, 3],
        "size": [-1.0, 1.0, 0.0],
        "style": np.outer([0, 0, 1.0], np.ones(6)),
    }
    towns, tastes = [f"t{n}" for n in range(80)], np.outer(np.arange(80) == 0, np.ones(6))
    assert picks(policy, new, x=np.zeros(80), town=towns, taste=tastes) == [3, 2] + [1, 2] * 39


@pytest.mark.parametrize("items", [2, 150])
@pytest.mark.parametrize("lacking", ["row features", "table features", "rewards", "variety"])
@pytest.mark.filterwarnings("ignore::backtrail.spec.BacktrailWarning")
def test_logs_with_little_in_them(items, lacking):
    log, table = shop(lambda log, size: 9.0 * (log["action"] == 1), rows=600, items=items)
    if lacking == "row features":
        del log["x"]
    elif lacking == "table features":
        table["size"] = np.ones(items)
    elif lacking == "rewards":
        log["reward"] = np.zeros(600)
    else:
        log["action"] = np.ones(600, int)
    policy = fit_values(bt.read(log, action_table=table), TrainOptions())
    acted = policy.act({"x": [0.0]}, scores=True)
    assert np.isfinite(acted["score_0"][0]) and (lacking == "rewards" or acted["action"][0] == 1)


def test_episodes_count_what_an_action_takes_from_later_steps():
    world = small("episodes", strength=0.0, own=0.0, rows=6000, actions=150)
    assert share(bt.train(logs_of(world), algorithm="linear", gamma=GAMMA), world, "unseen") > 0.5
    assert share(bt.train(logs_of(world), algorithm="linear", gamma=0), world, "unseen") < 0


def test_training_continues_across_tables():
    log, table = shop(lambda log, size: size * log["x"] + 3 * (log["action"] == 150))
    first = bt.train(bt.read(log, action_table=table, propensity="uniform"), algorithm="linear")
    later, newer = shop(lambda log, size: size * log["x"], rows=60, seed=1)
    later["action"] += 1000
    newer = {
        "action": np.append(newer["action"] + 1000, 150),
        "size": np.append(newer["size"], 0.5),
    }
    policy = bt.train(bt.read(later, action_table=newer, propensity="uniform"), start=first)
    assert policy.action_table.labels == tuple(sorted(newer["action"]))
    assert picks(policy, newer, x=[0.0]) == [150]
    assert picks(policy, {"action": [1, 2], "size": [-0.5, 0.5]}, x=[-1.0, 1.0]) == [1, 2]


def test_piled_up_units_are_pruned_and_the_scores_stay(auto, monkeypatch):
    world, policy = auto
    subpolicy = policy.subpolicy_for()
    model, actions = subpolicy.scorers[0], subpolicy.coding.catalogue.inputs
    rows = subpolicy.coding.inputs(logs_of(world).load())
    units = max(model.rows.model.outputs, model.actions.model.outputs)
    monkeypatch.setattr(towers, "_MOST_UNITS", 2 * units)
    pruned = towers.compressed(towers.total([(0.125, model)] * 8), rows, actions)
    assert pruned.rows.model.outputs <= units
    before, after = (each.pair_scores(rows, actions) for each in (model, pruned))
    assert np.std(after - before) < 0.1 * np.std(before)


def test_a_limit_on_cost_holds_and_prices_new_actions_too():
    log, table = shop(lambda log, size: (size + 1) * (2 + np.sign(log["x"])), rows=3000, items=150)
    log["price"] = 0.1 * (table["size"][log["action"]] + 1)
    logs = bt.read(log, action_table=table, propensity="uniform", cost="price")
    policy = bt.train(logs, algorithm="linear", limit="cost<=0.1", holdout=0.2)
    new = {"action": [500, 501], "size": [-1.0, 1.0]}
    assert picks(policy, new, x=[-1.5, 1.5]) == [500, 501]
    assert 0.085 < 0.1 * np.mean(table["size"][picks(policy, table, x=log["x"])] + 1) < 0.1


def test_rules_over_a_table_and_what_they_refuse():
    log, table = shop(lambda log, size: size * np.sign(log["x"] - 0.5), rows=1500, items=150)
    logs = bt.read(log, action_table=table, propensity="uniform")
    rules = bt.train(logs, algorithm="rules", set={"depth": 1}, holdout=0.1).training["rules"]
    assert (
        rules[0]["when"].startswith("x <= 0.")
        and rules[0]["action"] < 20 < 130 < rules[1]["action"]
    )
    with pytest.raises(OptionError, match="rules can keep to a --limit only"):
        bt.train(logs, algorithm="rules", limit="share:3<=0.5")


@pytest.mark.slow
def test_a_network_says_that_it_ignores_the_table():
    log, table = shop(lambda log, size: size, rows=100, items=3)
    with pytest.warns(BacktrailWarning, match="bc ignores the action table"):
        bt.train(bt.read(log, action_table=table), algorithm="bc", updates=0, hidden=[4])


def test_the_copy_of_a_logger_carries_over_to_new_actions():
    rng, size = np.random.default_rng(0), np.linspace(-1, 1, 200)
    action = rng.choice(200, 20_000, p=np.exp(size) / np.exp(size).sum())
    log = {"x": rng.normal(size=20_000), "action": action, "reward": rng.normal(size=20_000)}
    logs = bt.read(log, action_table={"action": np.arange(200), "size": size})
    new = {"action": [500, 501], "size": [-0.5, 0.5]}
    acted = clone_logger(logs, TrainOptions()).act(
        {"x": [0.0]}, action_table=new, probabilities=True
    )
    assert acted["p_501"][0] == pytest.approx(np.e / (1 + np.e), abs=0.02)


def test_many_labels():
    """A float32 for each of these rows and labels would take 120 MB."""
    log, _ = shop(lambda log, size: 1.0 * (log["action"] == 7), rows=6000, items=5000)
    log["action"][:100], log["reward"][:100] = 7, 1
    logs = bt.read(pa.table(log), propensity="uniform", actions=range(5000))
    tracemalloc.start()
    policy = bt.train(logs, algorithm="linear")
    rules = bt.explain(policy, logs).rules
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [rule["action"] for rule in rules] == [7] and peak < 110e6
