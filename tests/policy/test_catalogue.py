import tracemalloc

import numpy as np
import pandas as pd
import pytest

import backtrail as bt
from backtrail.policy import Component, Policy, Regression, Subpolicy, Tower, WeightedSum, mix
from backtrail.regression import AdditiveModel
from backtrail.spec import PolicyError
from tests.policy import catalogues
from tests.policy.catalogues import ITEMS, NEWER, Closest


def by_label(policy, taste=1.0, what="score", **more):
    asked = {"scores" if what == "score" else "probabilities": True}
    answer = policy.act({"taste": taste} | more, **asked)
    return {k.removeprefix(f"{what}_"): v for k, v in answer.items() if k.startswith(f"{what}_")}


def test_a_score_is_what_the_features_predict_plus_the_own_effect():
    assert by_label(catalogues.policy(), 2.0) == pytest.approx(
        {"lemon": -2, "bread": 0.5, "cake": 2.25}
    )


def test_a_newer_table_adds_drops_and_redescribes_actions():
    newer = catalogues.policy().with_action_table(NEWER)
    assert by_label(newer) == pytest.approx({"honey": 3, "bread": 0.5, "lemon": -2})
    rows = pd.DataFrame({"taste": [1.0, 0.1, -1.0]})
    assert list(catalogues.policy().act(rows, action_table=NEWER).item) == [
        "honey",
        "bread",
        "lemon",
    ]
    assert by_label(newer.with_action_table(ITEMS)) == by_label(catalogues.policy())


def test_a_policy_keeps_its_table_and_its_stages_follow(tmp_path):
    policy = catalogues.policy()
    policy.replace(stages=[policy]).with_action_table(NEWER).save(tmp_path / "policy")
    loaded = bt.load(tmp_path / "policy")
    assert loaded.action_table.labels == ("honey", "bread", "lemon")
    assert loaded.version == policy.with_action_table(NEWER).version != policy.version
    for own in (loaded, loaded.stages[0]):
        assert by_label(own) == pytest.approx({"honey": 3, "bread": 0.5, "lemon": -2})
        assert by_label(own.with_action_table(ITEMS))["cake"] == pytest.approx(1.25)


def test_offsets_sums_and_mixtures_follow_a_newer_table():
    coding = catalogues.coding()
    towers, costs = catalogues.towers(coding), Regression.constant([0, -9, 0], coding)
    summed = Policy.of(coding, WeightedSum((2.0, 1.0), (towers, costs))).with_action_table(NEWER)
    assert by_label(summed) == pytest.approx({"honey": 6 - 3, "bread": 1 - 9, "lemon": -4})
    priced = Policy({"default": Subpolicy(coding, (Component(towers, offsets=costs),))})
    clone = Policy.of(coding, Regression.constant([0, 0, 0], coding)).with_rule(sample=True)
    mixed = mix([(0.8, priced), (0.2, clone)]).with_action_table(NEWER)
    assert by_label(mixed, 1.0, "p") == pytest.approx({"honey": 0.8, "bread": 0.1, "lemon": 0.1})


def test_a_policy_trained_without_a_table_drops_actions_and_says_that_it_cannot_add_any():
    coding = catalogues.coding().as_trained()
    plain = Policy.of(
        coding,
        Regression.constant([1, 0, 2], coding),
        read_options=catalogues.policy().read_options,
    )
    with pytest.warns(
        UserWarning, match="only exploration can choose the 1 new one, such as 'honey'"
    ):
        newer = plain.with_action_table(NEWER)
    assert newer.act({"taste": 0})["item"] == "lemon"
    explored = by_label(newer.with_rule(explore=0.3), 0.0, "p")
    assert explored == pytest.approx({"honey": 0.1, "bread": 0.1, "lemon": 0.8})


def test_a_tower_with_layers():
    first = AdditiveModel(np.zeros(2), np.array([[1.0, -1.0]]))
    absolute = Tower(first, ((np.ones((2, 1)), np.array([10.0])),))
    again = Tower.from_arrays(absolute.to_arrays(""))
    assert again({"numbers": np.array([[-2], [3]], np.float32)}).tolist() == [[12], [13]]


def test_exploration_favours_plausible_and_rare_actions():
    policy = catalogues.policy().with_rule(explore=0.2)
    scores = np.array([-1, 0.5, 1.25])
    plausible, rare = np.exp(2 * scores / scores.std()), 1 / np.array([10, 5, 1])
    exploring = plausible / plausible.sum() / 2 + rare / rare.sum() / 4 + 1 / 12
    expected = 0.8 * np.array([0, 0, 1]) + 0.2 * exploring
    assert list(by_label(policy, 1.0, "p").values()) == pytest.approx(expected, rel=1e-5)
    # Among two, the gap is always two deviations.
    lemon = 0.2 * (1 / (1 + np.exp(4)) / 2 + 1 / 3 / 4 + 1 / 8)
    assert by_label(policy, 1.0, "p", allowed=["lemon", "bread"]) == pytest.approx(
        {"lemon": lemon, "bread": 1 - lemon, "cake": 0}, rel=1e-5
    )
    drawn = policy.act(pd.DataFrame({"taste": np.ones(20_000)}), seed=0)
    shares = drawn.item.value_counts(normalize=True)[["lemon", "bread", "cake"]]
    assert shares.to_numpy() == pytest.approx(expected, abs=0.005)
    assert drawn.propensity[drawn.item == "lemon"].to_numpy() == pytest.approx(
        expected[0], rel=1e-5
    )


def test_a_scorer_of_ones_own_reads_the_features_of_actions(tmp_path):
    log = pd.DataFrame({"taste": [-1.0, 1.0], "item": ["lemon", "cake"], "spend": [0.0, 1.0]})
    logs = bt.read(log, action="item", reward="spend", action_table=ITEMS)
    coding = bt.fit_coding(logs)
    assert dict(zip(coding.catalogue.trained, coding.catalogue.logged, strict=True)) == {
        "bread": 0, "cake": 1, "lemon": 1,
    }  # fmt: skip
    scorer = Closest(coding.catalogue.coding.scale[0])
    Policy.of(coding, scorer, read_options=logs.options).save(tmp_path / "policy")
    assert bt.load(tmp_path / "policy").act({"taste": 2.0}, action_table=NEWER)["item"] == "honey"
    with pytest.raises(PolicyError, match="needs logs with an action table"):
        Policy.of(coding.as_trained(), scorer)


def test_act_takes_a_newer_table_and_what_it_writes_is_a_log(tmp_path, cli):
    catalogues.policy().save(tmp_path / "policy")
    pd.DataFrame(NEWER).to_csv(table := tmp_path / "items.csv", index=False)
    pd.DataFrame({"taste": np.linspace(-1, 1, 200)}).to_csv(tmp_path / "rows.csv", index=False)
    out, given = tmp_path / "out.csv", [tmp_path / "rows.csv", "--action-table", table]
    cli("act", tmp_path / "policy", *given, "--out", out, "--explore", 0.3, "--seed", 0)
    acted = pd.read_csv(out).assign(spend=1.0)
    logs = bt.read(acted, action="item", reward="spend", action_table=table).load()
    explorer = catalogues.policy().with_rule(explore=0.3).with_action_table(logs.action_table)
    ((_, distribution),) = explorer.distributions_over(logs)
    assert set(acted.item) == {"honey", "bread", "lemon"}
    assert logs.propensity == pytest.approx(distribution.propensity_of(logs.action))
    cli("act", "uniform", *given, "--action", "item", "--out", out := tmp_path / "even.csv")
    assert pd.read_csv(out).propensity.tolist() == pytest.approx([1 / 3] * 200)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_many_labels(tmp_path, cli, monkeypatch):
    """The best of a thousand items is the sweetest, and no array of rows by items is ever made."""
    monkeypatch.setattr("backtrail.policy.history._SLAB_BYTES", 1 << 20)
    monkeypatch.setattr("backtrail.policy.tables._BLOCK_CELLS", 1 << 19)
    sweetness = np.linspace(0, 1, 1000)
    items = pd.DataFrame({"item": np.arange(1000), "sweetness": sweetness, "brand": "plain"})
    policy, rows = (
        catalogues.policy().with_action_table(items),
        pd.DataFrame({"taste": np.linspace(1, 20, 4000)}),
    )
    policy.save(tmp_path / "policy")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    logs = bt.read(
        rows.assign(item=7, spend=0), action="item", reward="spend", action_table=items
    ).load()
    command = "act", tmp_path / "policy", tmp_path / "rows.csv", "--out", tmp_path / "out.arrow"
    cli(*command)  # Imports take memory too.
    for work in (
        lambda: policy.with_rule(explore=0.1).act(rows),
        lambda: policy.act(rows.to_dict("records"), at_most={999: 10}),
        lambda: [len(own.probabilities) for _, own in policy.distributions_over(logs)],
        lambda: cli(*command, "--scores", "--at-most", "999=10"),
    ):
        assert peak_bytes(work) < 8 * len(rows) * len(items) * 0.6
    written = pd.read_feather(tmp_path / "out.arrow")
    assert written.item.tolist() == [998] * 3990 + [999] * 10
    np.testing.assert_allclose(written.filter(like="score_"), np.outer(rows.taste, sweetness), 1e-4)


def test_rows_that_bring_their_candidates_are_decided_among_them(tmp_path, cli):
    def event(taste, **sweetness):
        actions = [f"{name}|a sweet:{value}" for name, value in sweetness.items()]
        actions[0] = "0:-1:0.5 " + actions[0]
        return "\n".join([f"shared |u taste:{taste}", *actions, "\n"])

    (tmp_path / "old.vw").write_text(event(1, lemon=-1, cake=1) + event(-1, lemon=-1, cake=1))
    (tmp_path / "new.vw").write_text(event(3, lemon=-1, jam=3) + event(3, lemon=2, cake=1))
    logs = bt.read(tmp_path / "old.vw")
    coding = bt.fit_coding(logs)
    Policy.of(coding, Closest(1.0), read_options=logs.options).save(tmp_path / "policy")
    cli("act", tmp_path / "policy", tmp_path / "new.vw", "--out", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").action.tolist() == ["jam", "lemon"]


def test_a_table_in_other_units_or_spellings_is_warned_of(recwarn):
    items = pd.DataFrame({"item": range(1, 21), "price": range(10, 30), "brand": ["a", "b"] * 10})
    log = pd.DataFrame({"taste": [0.0, 1.0], "item": [1, 2], "spend": [0.0, 1.0]})
    coding = bt.fit_coding(bt.read(log, action="item", reward="spend", action_table=items))
    policy = Policy.of(coding, Closest(1.0))
    for changed, told in [
        ({"price": items.price * 100}, "'price' has changed: most of its values lie far outside"),
        ({"price": items.price / 100}, "'price' has changed: its values vary far less"),
        (
            {"brand": items.brand.str.upper()},
            "'brand' has changed: training never met 20 of its 20",
        ),
        ({"item": items.item.map("{:03}".format)}, "has '001' where the policy knows '1'"),
    ]:
        with pytest.warns(bt.BacktrailWarning, match=told):
            policy.with_action_table(items.assign(**changed))
    recwarn.clear()
    policy.with_action_table(items.assign(item=items.item + 15, price=items.price * 1.2))
    assert not recwarn.list
