"""`constant`, `linear` and `trees` on logs of one decision per user."""

import numpy as np
import pytest

import backtrail as bt
from backtrail.learners import clone_logger
from backtrail.learners.labels import shrunk_means
from backtrail.spec import OptionError, TrainOptions
from tests.learners.tables import actions, b_where_x_is_high, offers

PERSONAL = pytest.mark.parametrize("algorithm", ["linear", "trees"])


def scores(policy, **columns):
    subpolicy = policy.subpolicy_for()
    columns = {name: np.asarray(values) for name, values in columns.items()}
    return subpolicy.scorers[0].scores(subpolicy.coding.encode(columns, len(columns["x"])))


def test_constant_scores_each_action_by_its_mean_reward():
    log = offers(lambda c: 5 + c["x"] + 2.0 * (c["action"] == "b"))
    policy = bt.train(log, algorithm="constant")
    assert scores(policy, x=[-9.0, 9.0]) == pytest.approx(np.array([[5, 7], [5, 7]]), abs=0.1)


def test_means_of_few_rows_are_drawn_to_the_others():
    # The common mean is 0.75, the spread 0.1875 and the noise 0.025, so 0.1625 lies between.
    found = shrunk_means(np.array([0.0, 1.0, 9.0]), np.array([10.0, 30.0, 0.0]), variance=1)
    assert found == pytest.approx([0.75 / 2.625, 0.75 + 0.25 * 4.875 / 5.875, 0.75])


@PERSONAL
def test_the_action_follows_a_feature(algorithm):
    assert actions(bt.train(offers(b_where_x_is_high), algorithm=algorithm), x=[-1, 1.0]) == [*"ab"]


def test_trees_find_what_a_line_cannot():
    log = offers(lambda c: (c["action"] == "b") * (0.7 - abs(c["x"])), labels="abc")
    found = actions(bt.train(log, algorithm="trees"), x=[-2, 0, 2.0])
    assert [label == "b" for label in found] == [False, True, False]


@PERSONAL
def test_a_category_and_a_missing_value_decide(algorithm):
    def reward(c):
        return (c["action"] == "b") * ((c["city"] == "Oslo") + np.isnan(c["age"]) - 0.5)

    log = offers(
        reward,
        city=lambda rng, rows: rng.choice(["Oslo", "Rome", "Lima"], rows),
        age=lambda rng, rows: np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
    )
    rows = {"x": [0.0] * 3, "city": ["Oslo", "Rome", "Rome"], "age": [0, 0, np.nan]}
    assert actions(bt.train(log, algorithm=algorithm), **rows) == [*"bab"]


def test_every_level_of_a_large_category_counts():
    shops = np.array([f"shop {number}" for number in range(150)])

    def reward(c):
        return (c["action"] == "b") * (2 * np.isin(c["shop"], shops[::2]) - 1)

    log = offers(reward, rows=6000, shop=lambda rng, rows: rng.choice(shops, rows))
    policy = bt.train(log, algorithm="linear")
    assert actions(policy, x=np.zeros(150), shop=shops) == [*"ba"] * 75


@PERSONAL
def test_an_action_is_compared_only_where_it_was_allowed(algorithm):
    """c is open only to those who pay much more whatever they get, and it is the worst."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    allowed = np.column_stack([np.ones((3000, 2), bool), x > 0])
    action = rng.integers(allowed.sum(axis=1))
    log = {
        "x": x,
        "action": action,
        "allowed": allowed,
        "propensity": 1 / allowed.sum(axis=1),
        "reward": 3 * x + np.array([0, 0.5, -0.5])[action] + 0.3 * rng.normal(size=3000),
    }
    policy = bt.train(bt.read(log, allowed="allowed"), algorithm=algorithm)
    masks = [[True, True, True], [True, False, True]]
    assert actions(policy, x=[1.0, 1.0], allowed=masks) == [1, 0]


@pytest.mark.parametrize("algorithm", ["constant", "linear", "trees"])
def test_logged_propensities_undo_a_hidden_trait(algorithm):
    rng = np.random.default_rng(0)
    trait = rng.random(6000) < 0.5
    chance = np.where(trait, 0.8, 0.2)
    sent = rng.random(6000) < chance
    log = {
        "x": rng.normal(size=6000),
        "action": np.where(sent, "send", "hold"),
        "propensity": np.where(sent, chance, 1 - chance),
        "reward": trait - 0.2 * sent + 0.3 * rng.normal(size=6000),
    }
    assert actions(bt.train(log, algorithm=algorithm), x=[-1, 0, 1.0]) == ["hold"] * 3


def test_an_action_is_not_taken_where_it_was_never_tried():
    """b gains more and more with x, but above 1 the logger never chose it."""
    log = offers(b_where_x_is_high, rows=4000)
    log["action"][log["x"] > 1] = "a"
    log = {"x": log["x"], "action": log["action"], "reward": log["reward"] * (log["x"] <= 1)}
    assert actions(bt.train(log, algorithm="linear"), x=[-1, 0.7, 2]) == [*"aba"]


def test_minimise_takes_the_lowest_reward():
    logs = bt.read(offers(b_where_x_is_high), minimise=True)
    assert actions(bt.train(logs, algorithm="linear"), x=[-1, 1.0]) == [*"ba"]


def test_a_cost_counts_against_its_action():
    logs = bt.read(offers(b_where_x_is_high), action_cost={"a": 0, "b": 1})
    assert actions(bt.train(logs, algorithm="linear"), x=[0.7, 1.3]) == [*"ab"]


def test_weights_decide_whose_gain_counts_more():
    log = offers(lambda c: (c["action"] == "b") * (c["x"] + 0.3))
    weighted = bt.read(log | {"w": np.where(log["x"] < 0, 10, 1)}, weight="w")
    assert actions(bt.train(log, algorithm="constant"), x=[0.0]) == ["b"]
    assert actions(bt.train(weighted, algorithm="constant"), x=[0.0]) == ["a"]


def test_an_unknown_reward_is_not_a_zero():
    log = offers(lambda c: 5.0 + (c["action"] == "b"))
    log["reward"][:1000][log["action"][:1000] == "b"] = np.nan
    for meaning, best in [("unknown", "b"), ("zero", "a")]:
        policy = bt.train(bt.read(log, missing_reward=meaning), algorithm="constant")
        assert actions(policy, x=[0.0]) == [best]


@PERSONAL
def test_a_dose_follows_a_feature_and_stays_in_the_logged_range(algorithm):
    """The best dose is 5 + 2x. The logger gives more to those whose reward is higher anyway."""
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 4000))
    dose = 5 + z + rng.uniform(-4, 4, 4000)
    reward = 3 * z - (dose - 5 - 2 * x) ** 2 / 10 + 0.3 * rng.normal(size=4000)
    policy = bt.train({"x": x, "z": z, "action": dose, "reward": reward}, algorithm=algorithm)
    *found, extreme = actions(policy, x=[-1, 0, 1, 15.0], z=[0.0] * 4)
    assert found == pytest.approx([3, 5, 7], abs=0.7)
    assert extreme < dose.max()


def test_the_best_of_a_large_catalogue_is_found_even_if_it_is_rarely_shown():
    rng = np.random.default_rng(0)
    item = np.concatenate([rng.integers(299, size=6000), np.full(10, 299)])
    reward = 3.0 * (item == 299) + 0.3 * rng.normal(size=len(item))
    log = {"x": rng.normal(size=len(item)), "action": np.char.add("item ", item.astype(str))}
    log |= {"reward": reward, "propensity": np.bincount(item)[item] / len(item)}
    policy = bt.train(log, algorithm="linear")
    assert actions(policy, x=[0.0]) == ["item 299"]


def test_each_agent_learns_from_its_own_rows():
    def reward(c):
        return 1.0 * ((c["action"] == "b") == (c["agent"] == "p"))

    log = offers(reward, agent=lambda rng, rows: rng.choice(["p", "q"], rows))
    policy = bt.train(log, algorithm="constant", policy_of={"p": "one", "q": "other"})
    assert actions(policy, x=[0.0, 0.0], agent=["p", "q"]) == [*"ba"]


@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize("labels", ["a", "abc"])
def test_a_handful_of_rows_still_gives_a_policy(rows, labels):
    log = offers(lambda c: 0 * c["x"], rows=rows, labels=labels, noise=0)
    assert actions(bt.train(log, algorithm="trees"), x=[0.0])[0] in log["action"]


def test_a_log_beyond_the_memory_cap_is_sampled_and_the_record_says_so():
    policy = bt.train(offers(b_where_x_is_high, rows=9000), algorithm="linear", memory="2MB")
    assert policy.training["rows"] == 9000
    assert 1000 < policy.training["training_rows"] == len(policy.trained_on) < 5000
    assert actions(policy, x=[-1, 1.0]) == [*"ab"]


def test_continuing_keeps_what_few_new_rows_cannot_show_and_yields_to_many():
    earlier = bt.train(offers(b_where_x_is_high), algorithm="linear")
    few = offers(b_where_x_is_high, rows=45, labels="abc", seed=1, noise=0.1)
    kept = bt.train(few, start=earlier, algorithm="trees")
    assert [label == "b" for label in actions(kept, x=[-1.5, 1.5])] == [False, True]
    assert len(kept.trained_on) == 2045
    turned = bt.train(offers(lambda c: -b_where_x_is_high(c), seed=2), start=earlier)
    assert (turned.training["algorithm"], actions(turned, x=[-1, 1.0])) == ("linear", [*"ba"])


def test_transforms_change_what_is_learned():
    def turned(episodes):
        return {"reward": -episodes.reward}

    policy = bt.train(offers(b_where_x_is_high), algorithm="linear", transforms=[turned])
    assert actions(policy, x=[-1, 1.0]) == [*"ba"]


def test_what_only_a_network_can_do_is_refused_or_told():
    log = offers(b_where_x_is_high, rows=100)
    with pytest.raises(OptionError, match="trees cannot remember"):
        bt.train(log, algorithm="trees", encoder="gru")
    with pytest.raises(OptionError, match="no setting 'dropout'"):
        bt.train(log, algorithm="linear", set={"dropout": 0.1})
    with pytest.raises(OptionError, match="several numbers"):
        bt.train(log | {"action": np.random.default_rng(0).random((100, 2))}, algorithm="linear")
    with pytest.warns(bt.BacktrailWarning, match="ignores --updates"):
        bt.train(log, algorithm="linear", updates=5)


def test_the_clone_draws_as_the_logger_did():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    action = np.where(rng.random(4000) < np.where(x > 0, 0.9, 0.3), "b", "a")
    clone = clone_logger(bt.read({"x": x, "action": action, "reward": 0 * x}), TrainOptions())
    found = clone.act({"x": np.array([-1, 1.0])}, probabilities=True)["p_b"]
    assert found == pytest.approx([0.3, 0.9], abs=0.08)
