"""Vowpal Wabbit's logs, in files that its own parser reads in the same way."""

import gzip
import json

import numpy as np
import pytest

import backtrail as bt
from backtrail.logs import read_for, read_rows
from backtrail.logs.ingest.action_table import columns_of
from backtrail.spec import LogError
from tests.logs.tables.helpers import taken, warned, write

pytestmark = pytest.mark.filterwarnings("ignore::backtrail.spec.BacktrailWarning")

CB = """\
1:2:0.5 first|user:2 age:1.5 age:1 |place city:Paris | time:3 a b
1 2:-1:0.25 3 'second |user vip |place city=Rome | b
| b
3:0:0.125 |user age:4e-1
"""
ADF = """\
shared |user age:30 plan=gold
0:-1:0.5 shoe|item price:5 red
hat|item price:2

shared |user age:40
hat|item price:3
0:0.5:0.25 cap|item price:1 blue
shoe|item price:5 red

shared |user age:50
shoe|item price:5 red
coat|item price:9
"""


def event(multi, taken, **more):
    return {
        "_label_cost": -1,
        "_label_probability": 0.8,
        "_label_Action": taken,
        "_labelIndex": taken - 1,
        "Timestamp": "2026-03-02T16:31:29.2460000Z",
        "a": [taken, 3 - taken],
        "c": {"user": {"age": 2.5, "city": "Le Mans", "vip": True, "_note": 1}, "_multi": multi},
        "p": [0.8, 0.2],
    } | more


SHOE = {"i": {"id": "shoe"}, "j": [{"size": 9}, {"look": [0.5, 2]}]}
HAT = {"_tag": "hat", "j": [{"size": 1}]}
EVENTS = [
    event([SHOE, HAT], 2, EventId="a"),
    event([HAT, SHOE], 2, EventId="b", pdrop=0.75, _label_cost=0),
    event([HAT, SHOE], 1, EventId="c", _skipLearn=True),
]


def lines(events):
    return "".join(json.dumps(one) + "\n" for one in events)


def rows(logs):
    return logs.to_arrow().drop_columns(["terminated", "truncated"]).to_pydict()


def test_cb_lines_have_namespaces_values_tags_and_allowed_actions(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(CB.encode()))
    logs = bt.read(tmp_path / "log.gz")
    assert logs.format == "vw"
    assert rows(logs) == {
        "place.city": ["Paris", "Rome", None],
        "user.age": [5, 0, pytest.approx(0.4)],
        "time": [3, 0, 0],
        "a": [1, 0, 0],
        "b": [1, 1, 0],
        "user.vip": [0, 1, 0],
        "action": [1, 2, 3],
        "reward": [-2, 1, 0],
        "propensity": [0.5, 0.25, 0.125],
        "allowed": [[1, 2, 3]] * 3,
    }
    assert warned(logs, "1 examples have no cost")


def test_adf_examples_bring_their_actions_and_candidates(tmp_path):
    logs = bt.read(write(tmp_path, ADF.replace("\n", "\r\n"), "log.txt"))
    assert logs.format == "vw-adf"
    assert rows(logs) == {
        "user.plan": ["gold", None],
        "user.age": [30, 40],
        "action": ["shoe", "cap"],
        "reward": [1, -0.5],
        "propensity": [0.5, 0.25],
        "allowed": [["hat@1", "shoe"], ["cap", "hat", "shoe"]],
    }
    assert columns_of(logs.action_table).to_pydict() == {
        "action": ["cap", "hat", "hat@1", "shoe"],
        "item": ["blue", None, None, "red"],
        "item.price": [1, 3, 2, 5],
    }


def test_actions_without_tags_go_by_their_features(tmp_path):
    logs = bt.read(write(tmp_path, "| a:2 b\n0:1:0.5 | c\n| c\n\n0:1:0.5 | b a:2\n| c\n", "log"))
    assert taken(logs) == ["c", "a:2 b"]
    assert logs.spec.actions.labels == ("a:2 b", "c", "c#2")


def test_a_tag_on_every_line_of_an_example_names_no_action(tmp_path):
    text = "0:1:0.5 first| a\nfirst| b\n\nsecond| a\n0:1:0.5 second| b\n"
    assert bt.read(write(tmp_path, text, "log")).spec.actions.labels == ("a", "b")


def test_dsjson_events_have_times_weights_and_actions(tmp_path):
    late = event([SHOE, HAT], 1, o=[{"v": 2.5}])
    unpaid = {name: late[name] for name in ("Timestamp", "a", "c", "p")}
    more = [unpaid | {"o": late["o"]}, unpaid, {"RewardValue": 1, "EventId": "z"}]
    logs = bt.read(write(tmp_path, lines(EVENTS + more), "log.json"))
    found = rows(logs)
    assert logs.format == "dsjson"
    assert str(found.pop("time")[0]) == "2026-03-02 16:31:29.246000+00:00"
    assert found == {
        "user.city": ["Le Mans"] * 3,
        "user.age": [2.5] * 3,
        "user.vip": [1] * 3,
        "action": ["hat", "shoe", "shoe"],
        "reward": [1, 0, 2.5],
        "propensity": [0.8] * 3,
        "weight": [1, 4, 1],
    }
    assert logs.action_table.columns["j.look.1"].tolist() == [0, 2]
    assert all(warned(logs, words) for words in ("_skipLearn", "no cost", "no decision", "in 'o'"))


@pytest.mark.parametrize(
    ("flags", "examples", "between"),
    [
        ("--cb_explore 3", CB.splitlines(), "\n"),
        ("--cb_explore_adf", ADF.split("\n\n"), "\n\n"),
        ("--cb_explore_adf --dsjson --chain_hash", lines(EVENTS).splitlines(), "\n"),
    ],
    ids=["cb", "adf", "dsjson"],
)
def test_vowpal_wabbit_finds_the_same_labels_weights_and_values(tmp_path, flags, examples, between):
    workspace = pytest.importorskip("vowpalwabbit").Workspace(f"{flags} --quiet --noconstant")

    def total(example):
        return sum(value for _, value in example.iter_features())

    theirs = []
    for parsed in map(workspace.parse, examples):
        group = parsed if isinstance(parsed, list) else [parsed]
        for line in group:
            label = line.get_label()
            for cost in (x for x in label.costs if x.probability > 0):
                values = total(group[0]), total(line) * (line is not group[0])
                theirs.append([-cost.cost, cost.probability, label.weight, *values])

    def totals(features, columns):
        return (
            sum(columns[x.name] >= 0 if x.categories else columns[x.name] for x in features) * 1.0
        )

    logs = bt.read(write(tmp_path, between.join(examples), "log"))
    episodes, table, ones = logs.load(), logs.action_table, np.ones(logs.rows)
    ours = [
        episodes.reward,
        episodes.propensity,
        ones if episodes.weight is None else episodes.weight,
        totals(logs.spec.features, episodes.features),
        totals(table.features, table.columns)[episodes.action] if table else 0 * ones,
    ]
    assert np.allclose(np.transpose(ours), theirs)


def test_a_feature_that_one_file_lacks_is_zero_there(tmp_path):
    first = write(tmp_path, "shared | a:2\n0:1:0.5 x| p:1\ny| p:2\n", "1.vw")
    second = write(tmp_path, "shared | b:3\n0:1:0.5 z| q:1\ny| p:2\n", "2.vw")
    logs = bt.read([first, second])
    assert (rows(logs)["a"], rows(logs)["allowed"]) == ([2, 0], [["x", "y"], ["y", "z"]])
    assert logs.action_table.current().columns["q"].tolist() == [0, 0, 1]
    assert not logs.warnings
    assert [x.name for x in bt.read([first, second], ignore="q").action_table.features] == ["p"]


def test_later_files_are_read_with_a_policys_features(tmp_path):
    logs = bt.read(write(tmp_path, ADF, "log.vw"))
    later = write(
        tmp_path,
        "shared |user new:1\n0:1:1 bag|item red\n\nshared |user age:7\n7|item price:4\n",
        "later.vw",
    )
    policy = {"spec": logs.spec, "known_actions": logs.action_table}
    again = read_for(later, logs.options, **policy)
    assert rows(again)["user.age"] == [0]
    assert columns_of(again.action_table).to_pydict() == {
        "action": ["bag"],
        "item": ["red"],
        "item.price": [0],
    }
    to_decide = read_rows(later, logs.options, **policy)
    assert to_decide.columns["user.age"].tolist() == [0, 7]
    assert to_decide.action_table.labels == ("bag", "7")
    assert to_decide.allowed.tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ccb shared | a\nccb action | b\nccb slot 0:1:0.5 | c\n", r"line 1: .*\(CCB\)"),
        ("slates shared 0.8 | a\nslates action 0 | b\n", "line 1: .* for slates"),
        ("ca 185.1:0.6:0.01 | a\n", r"\(CATS\)"),
        (lines([{"c": {"_multi": [], "_slots": []}, "_outcomes": []}]), r"\(CCB\) or slates"),
        ("1:1:0.5 | a\n1:0.5 2:1 | a\n", "line 2: the label '1:0.5' is not action:cost:prob"),
        ("1:1:0.5 | a\n\n2:1:0 | a\n", r"line 3: .* probability in \(0, 1\]"),
        ("1:1:0.5 | a\n2:1:0", "line 2: .* cut off"),
        ("shared | a\n0:1:0.5 | b\nshared | a\n0:1:0.5 | b\n", "line 3: .* empty line between"),
        (lines(EVENTS)[:-9], "line 3: not valid JSON"),
        (lines([event([HAT], 2)]), "action 2 was taken, but _multi has 1"),
        ("| a\n| b\n", "2 examples have no cost"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(LogError, match=message):
        bt.read(write(tmp_path, text, "log.txt"))


def test_dsjson_is_plain_json_lines_to_whoever_names_its_fields(tmp_path):
    path = write(tmp_path, lines(EVENTS), "log.json")
    logs = bt.read(path, action="_label_Action", reward="_label_cost", features="c.user.age")
    assert (logs.format, taken(logs)) == ("jsonl", [2, 2, 1])


def test_a_table_with_bars_between_its_cells_is_still_a_table(tmp_path):
    for bar in ("|", " | "):
        text = "at|action|reward\n10:30:01|a|1\n10:31:01|b|0\n".replace("|", bar)
        assert bt.read(write(tmp_path, text, "log.txt")).format == "csv"
