"""Chances, weights, costs and outcomes: what they mean, and that they survive every route."""

from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest

import backtrail as bt
from backtrail.logs import read_for
from backtrail.spec import LogError, OptionError

from .helpers import by_identity, kinds, warned, write

pytestmark = pytest.mark.filterwarnings("ignore::backtrail.spec.BacktrailWarning")

LOG = {"x": [1, 2, 3, 4], "action": ["a", "b", "b", "a"], "reward": [1.0, 0.0, 2.0, 4.0]}
held = partial(by_identity, with_origins=True)


def chances(log=LOG, **options):
    return bt.read(log, **options).load().propensity.tolist()


def test_stated_chances_go_by_label():
    assert chances(propensity="uniform") == [0.5] * 4
    assert chances(propensity="uniform", actions="a,b,c,d") == [0.25] * 4
    for spelling in ("a=0.2,b=0.8", "b = 80%, a = 1/5", {"a": 0.2, "b": 0.8}):
        assert chances(propensity=spelling) == [0.2, 0.8, 0.8, 0.2]
    assert chances(LOG | {"action": [0, 1, 1, 0]}, propensity="0.0=0.2,1=0.8")[0] == 0.2
    assert (
        chances(LOG | {"action": [True, False] * 2}, propensity={True: 0.2, False: 0.8})[0] == 0.2
    )


def test_allowed_actions_share_the_stated_chances():
    log = LOG | {"allowed": [["a"], ["a", "b"], ["b", "c"], ["a", "b", "c"]]}
    assert chances(log, propensity="uniform") == pytest.approx([1, 1 / 2, 1 / 2, 1 / 3])
    assert chances(log, propensity="a=.5,b=.3,c=.2") == pytest.approx([1, 3 / 8, 3 / 5, 1 / 2])


def test_uniform_over_a_range_is_a_density():
    log = LOG | {"action": [5.5, 7.25, 9.1, 14.0]}
    assert chances(log, propensity="uniform", action_bounds="5,15") == [0.1] * 4


def test_a_column_named_uniform_wins():
    assert chances(LOG | {"uniform": [0.1] * 4}, propensity="uniform") == [0.1] * 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"propensity": "a=0.2,b=0.2"}, "add up to 1, not to 0.4"),
        ({"propensity": "a=0.2,bb=0.8"}, "Did you mean 'b'"),
        ({"propensity": "a=1"}, "row 2: this action was taken"),
        ({"propensity": "a=x,b=1"}, "'x', given for 'a', is not a number"),
        ({"propensity_of": "a"}, "needs a column"),
        ({"propensity_of": "a", "propensity": "uniform"}, "cannot go with"),
        ({"propensity_of": "c", "propensity": "x"}, "'c', which is no action"),
        ({"propensity_of": "a", "propensity": "x", "actions": "a,b,c"}, "exactly two"),
        ({"action_cost": "bb=1"}, "Did you mean 'b'"),
        ({"action_cost": "b"}, "LABEL=NUMBER"),
        ({"action_cost": "b=1", "cost": "x"}, "not both"),
        ({"outcomes": "x", "features": "x"}, "both a feature and an outcome"),
        ({"weight": "reward", "reward": "x"}, "row 2: 0.0 is not a weight"),
    ],
)
def test_flags_that_do_not_fit_are_refused(options, words):
    with pytest.raises((OptionError, LogError), match=words):
        bt.read(LOG, **options)


def test_chance_of_treatment():
    log = LOG | {"propensity": [0.25, 0.25, 0.5, 0.75]}
    assert chances(log, propensity_of="b") == [0.75, 0.25, 0.5, 0.25]


def test_blank_propensity():
    logs = bt.read(LOG | {"propensity": [0.2, None, 0.8, 0.2]})
    np.testing.assert_equal(logs.load().propensity, [0.2, np.nan, 0.8, 0.2])
    assert warned(logs, "1 of 4 rows have no 'propensity'")


def test_what_is_true_of_one_log_is_not_remembered():
    stated = bt.read(LOG, propensity="a=0.2,b=0.8")
    assert stated.options.propensity is None
    assert read_for(LOG, stated.options, stated.spec).load().propensity is None
    log = LOG | {"p": [0.25] * 4}
    turned = bt.read(log, propensity="p", propensity_of="b")
    assert read_for(log, turned.options, turned.spec).load().propensity.tolist() == [0.25] * 4


def test_stated_chances_leave_logged_ones_alone(tmp_path):
    write(tmp_path, "x,action,reward\n1,a,1\n2,b,0\n", "1-trial.csv")
    write(tmp_path, "x,action,reward,propensity\n3,a,1,0.95\n", "2-policy.csv")
    assert chances(tmp_path, propensity="uniform") == [0.5, 0.5, 0.95]


def test_a_store_is_turned_round_once(tmp_path):
    log, right = LOG | {"propensity": [0.25] * 4}, [0.75, 0.25, 0.25, 0.75]
    bt.read(log, propensity_of="b").write(tmp_path / "turned")
    bt.read(log).write(tmp_path / "raw")
    assert chances(tmp_path / "turned", propensity_of="b") == right
    assert chances(tmp_path / "turned", propensity_of="b", minimise=True) == right
    assert chances([tmp_path / "raw", tmp_path / "turned"], propensity_of="b") == right * 2
    with pytest.raises(OptionError, match="read with --propensity-of b"):
        bt.read(tmp_path / "turned", propensity_of="a")


def test_a_cost_counts_against_its_action():
    plain = bt.read(LOG, action_cost="b=0.5").load()
    assert plain.reward.tolist() == [1, -0.5, 1.5, 4]
    assert plain.outcomes["cost"].tolist() == [0, 0.5, 0.5, 0]
    logs = bt.read(LOG | {"fee": [0, 0.5, 0.5, 0]}, cost="fee", minimise=True)
    assert logs.load().reward.tolist() == [-1, -0.5, -2.5, -4]
    assert logs.summary()["rewards"] == {"min": 0.5, "mean": 2.0, "max": 4}


def test_final_outcome():
    log = LOG | {"episode": [1, 1, 2, 2], "reward": [None, 1.0, None, 3.0]}
    with pytest.raises(LogError, match="--missing-reward zero"):
        bt.read(log)
    zero, unknown = (bt.read(log, missing_reward=way) for way in ("zero", "unknown"))
    assert zero.load().reward.tolist() == unknown.load().reward.tolist() == [0, 1, 0, 3]
    assert zero.load().observed is None
    assert unknown.load().observed.tolist() == [False, True, False, True]
    assert unknown.summary()["rewards"]["mean"] == 2
    assert bt.read(log, episode="none", missing_reward="unknown").summary()["mean_return"] == 2
    assert (
        bt.read(log | {"reward": [None] * 4}, missing_reward="unknown").summary()["mean_return"]
        is None
    )


def test_outcomes_may_come_with_the_table_of_rewards():
    log = {"id": [1, 2, 3], "action": [0, 1, 0], "opened": [1, 0, 1]}
    orders = {"id": [1, 1, 3], "reward": [5.0, 7.0, 2.0], "refund": [0.0, 7.0, 1.0]}
    episodes = bt.read(log, rewards=orders, outcomes="opened,refund").load()
    assert episodes.reward.tolist() == [12, 0, 2]
    assert episodes.outcomes["refund"].tolist() == [7, 0, 1]
    assert episodes.outcomes["opened"].tolist() == [1, 0, 1]


def test_organic_order():
    log = {"id": [1, 2], "x": [1, 2], "action": [0, 1]}
    logs = bt.read(log, rewards={"id": [1, None], "reward": [5.0, 9.0]})
    assert logs.load().reward.tolist() == [5, 0]
    assert warned(logs, "1 outcomes belong to no decision")


@pytest.fixture
def everything(tmp_path):
    for month in (1, 2):
        rows = [
            f"{user},{month},{user / 4},{'ab'[user % 2]},{user % 5 or ''},{user % 3},{1 + user % 2},u{user}"
            for user in range(200)
        ]
        text = "\n".join(["episode,time,x,action,reward,left,n,name", *rows])
        write(tmp_path / "logs", text, f"{month}.csv")
    return {
        "source": tmp_path / "logs", "propensity": "a=0.25,b=0.75", "action_cost": "b=0.5",
        "minimise": True, "missing_reward": "unknown", "outcomes": "left", "weight": "n",
        "ignore": "name",
    }  # fmt: skip


def test_each_row_knows_its_file_and_what_was_not_used(everything):
    logs = bt.read(**everything)
    episodes = logs.load()
    assert kinds(logs) == {"x": "number"}
    assert [name[-5:] for name in episodes.source_names] == ["1.csv", "2.csv"]
    assert episodes.source.tolist() == [0, 1] * 200
    assert episodes.weight[:4].tolist() == [1, 1, 2, 2]
    assert len(np.unique(episodes.unused["name"])) == 200


def test_all_of_it_survives_streaming_splits_and_stores(everything, tmp_path):
    logs = bt.read(**everything)
    streamed = bt.read(**everything, memory="20KB")
    assert not streamed.in_memory
    assert held(streamed) == held(logs)
    assert held(streamed.split(0.3)[0]) == held(logs.split(0.3)[0])
    logs.write(tmp_path / "store")
    kept = held(logs) | {"unused": {}}
    assert held(bt.read(tmp_path / "store")) == kept
    assert held(bt.read(tmp_path / "store", time_limit=9)) == kept
    stored = pq.read_table(tmp_path / "store")
    assert stored["reward"].to_pylist()[:4] == [None, None, 1.5, 1.5]
    assert not any("name" in column for column in stored.column_names)


def test_a_policy_minimises_a_store_that_was_not_told_to(tmp_path):
    learned = bt.read(LOG, minimise=True, action_cost="b=0.5")
    bt.read(LOG).write(tmp_path / "store")
    again = read_for(tmp_path / "store", learned.options, learned.spec)
    assert again.load().reward.tolist() == [-1, -0.5, -2.5, -4]
