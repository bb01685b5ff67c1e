"""Roles, features, actions and the checks on them."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import backtrail as bt
from backtrail import Content, Format, tables
from backtrail.logs import raw_rows, read_for, read_rows
from backtrail.spec import LogError, OptionError, ReadOptions
from tests.logs.tables.helpers import by_identity, kinds, steps, table, taken, warned, write


def test_a_mistyped_column_gets_the_closest_match_and_the_list():
    with pytest.raises(LogError, match=r"'ofer' for --action\. Did you mean 'offer'.*offer, spend"):
        bt.read({"offer": [1], "spend": [1]}, action="ofer", reward="spend")
    with pytest.raises(OptionError, match="Did you mean 'episode'"):
        bt.read(table(x=[1]), episod="x")


def test_a_log_without_rewards_must_be_asked_for():
    with pytest.raises(LogError, match="--reward none"):
        bt.read({"x": [1], "action": [1]})
    assert bt.read({"x": [1], "action": [1]}, reward="none").load().reward.tolist() == [0]


def test_rllib_names_need_no_flags_and_roles_remap_them():
    rows = {"eps_id": [1, 1], "obs": [[1], [2]], "new_obs": [[2], [3]], "actions": [0, 1]}
    rows |= {"rewards": [1, 2], "dones": [0, 0], "action_logp": [0, -1], "vf_preds": [0.5, 0.1]}
    logs = bt.read(rows)
    assert (kinds(logs), steps(logs, "obs")) == ({"obs": "vector"}, [([1], [2]), ([2], [3])])
    assert logs.load().propensity == pytest.approx([1, 1 / math.e])
    assert bt.read(rows, reward="vf_preds").load().reward.tolist() == [0.5, 0.1]


def test_kinds_of_features(tmp_path):
    path = write(
        tmp_path,
        """
        n,flag,plan,zip,v,nested,joined,action,reward
        1.5,yes,NA,01234,"[1, 2]","{""a"": 1, ""b"": ""x""}",2026-01-01,0,1
        NA,,,94110,[3. 4.],"{""a"": 2}",2026-01-02,1,0
        """,
    )
    logs = bt.read(path)
    assert kinds(logs) == {
        "n": "number",
        "flag": "boolean",
        "plan": "category",
        "zip": "category",
        "v": "vector",
        "nested.a": "number",
        "nested.b": "category",
    }
    found = logs.to_arrow().to_pydict()
    assert (found["n"], found["flag"], found["plan"]) == ([1.5, None], [True, None], ["NA", None])
    assert (found["zip"], found["v"]) == (["01234", "94110"], [[1, 2], [3, 4]])
    assert warned(logs, "'joined' is not taken as a feature")


def test_dict_tuple_and_image_observations():
    camera = np.arange(2 * 4 * 4 * 3, dtype=np.uint8).reshape(2, 4, 4, 3)
    arm = (np.ones((2, 2, 3), np.float32), np.array([5, 6]))
    logs = bt.read({"obs": {"camera": camera, "arm": arm}, "action": [0, 1], "reward": [0, 1]})
    assert [(f.name, f.kind, f.shape) for f in logs.spec.features] == [
        ("obs.camera", "image", (4, 4, 3)),
        ("obs.arm.0", "vector", (2, 3)),
        ("obs.arm.1", "number", ()),
    ]
    assert np.array_equal(logs.load().features["obs.camera"], camera)
    cells = [{"camera": camera[i], "arm": (arm[0][i], 5 + i)} for i in range(2)]
    assert by_identity(bt.read(pd.DataFrame(table(obs=cells, reward=[0, 1])))) == by_identity(logs)


def test_ignore_extras_categories_and_cost():
    rows = table(x=[1, 2], shop=[7, 9], note=["a", "b"], junk=[0, 0], fee=[0.25, 2])
    logs = bt.read(rows, ignore="junk", extras="note", categories="shop", cost="fee")
    assert kinds(logs) == {"x": "number", "shop": "category"}
    assert logs.load().extras["note"].tolist() == ["a", "b"]
    assert logs.load().reward.tolist() == [0.75, -1]


def test_whole_numbers_stored_as_text_stay_text_unless_named():
    rows = table(age=["31", "45"])
    assert kinds(bt.read(rows)) == {"age": "category"} and warned(bt.read(rows), "--numbers age")
    assert bt.read(rows, numbers="age").load().features["age"].tolist() == [31, 45]


def test_vectors_of_another_length_are_named_unless_agents_differ():
    rows = table(v=[[1, 2], [1, 2, 3], [3, 4]])
    with pytest.raises(LogError, match=r"column 'v', row 2: .* does not have 2 values"):
        bt.read(rows)
    padded = bt.read(rows | {"agent": list("pqp"), "action": [[0.5], [1, 2], [0.1]]}).load()
    assert np.isnan(padded.features["v"][:, 2]).tolist() == [True, False, True]
    assert np.isnan(padded.action[:, 1]).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("reward", "inf"),
        ("reward", "nan"),
        ("reward", ""),
        ("reward", "lots"),
        ("x", "1e300"),
        ("x", "about 1"),
    ],
)
def test_bad_number(tmp_path, column, value):
    rows = [{"x": i / 100, "action": i % 2, "reward": 1} for i in range(100)]
    rows[6][column] = value
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(LogError, match=rf"log\.csv: column '{column}', row 7: "):
        bt.read(tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["3", "0", "2"], [3, 0, 2]),
        (["007", "7", "NA"], ["007", "7", "NA"]),
        (["1", "2", "None"], ["1", "2", "None"]),
        (["1.0", "2.0"], [1, 2]),
        (["TRUE", "false"], [True, False]),
        (["yes", "no"], ["yes", "no"]),
        (["10%", "$5"], ["10%", "$5"]),
    ],
)
def test_action_labels(tmp_path, cells, labels):
    logs = bt.read(write(tmp_path, "action,reward\n" + "".join(f"{cell},1\n" for cell in cells)))
    assert repr(taken(logs)) == repr(labels)
    assert logs.spec.actions.size == len(labels)


@pytest.mark.parametrize(
    ("action", "options", "kind"),
    [
        (list(range(100)), {}, "discrete"),
        (list(range(101)), {}, "continuous"),
        (list(range(101)), {"action_kind": "discrete"}, "discrete"),
        ([1, 2], {"action_kind": "continuous"}, "continuous"),
        ([0.5, 1], {}, "continuous"),
        ([0.5, 1], {"action_kind": "discrete"}, "discrete"),
        ([[0, 1], [1, 1]], {}, "continuous"),
        ([[0, 1], [1, 1]], {"action_kind": "discrete"}, "discrete"),
    ],
)
def test_kind_of_action(action, options, kind):
    logs = bt.read(table(action=action), **options)
    assert logs.spec.actions.kind == kind
    assert logs.to_arrow()["action"].to_pylist() == action


def test_actions_of_several_parts():
    rows = {
        "channel": ["sms", "mail"],
        "hour": [9, 18],
        "a": [0.5, 1.5],
        "b": [-1.0, 2.5],
        "reward": [0, 1],
    }
    both = bt.read(rows, action="channel,hour")
    assert (taken(both), both.spec.actions.parts) == (
        [("sms", 9), ("mail", 18)],
        ("channel", "hour"),
    )
    numbers = bt.read(rows, action="a,b").spec.actions
    assert (numbers.kind, numbers.low, numbers.high) == ("continuous", (0.5, -1), (1.5, 2.5))
    mixed = bt.read(rows, action="channel,a")
    assert (mixed.spec.actions.kind, mixed.load().action.tolist()) == (
        "composite",
        [[1, 0.5], [0, 1.5]],
    )


def test_a_declared_action_exists_unlogged_and_an_undeclared_one_is_refused():
    assert bt.read(table(action=["b", "a"]), actions="c,b,a").load().action.tolist() == [1, 2]
    assert bt.read(table(action=[0, 2]), actions="0,1,2").spec.actions.labels == (0, 1, 2)
    assert bt.read(table(action=[1, 1]), action_space=spaces.Discrete(3)).spec.actions.size == 3
    assert (
        bt.read(table(action=[[0, 2]]), action_space=spaces.MultiDiscrete([2, 3])).spec.actions.size
        == 6
    )
    with pytest.raises(LogError, match=r"row 2: .*not among the declared"):
        bt.read(table(action=["a", "z"]), actions="a,b")


def test_declared_spaces_are_checked():
    box = spaces.Box(-1, 1, (2,))
    rows = table(obs=[[0, 0.5], [0, 1]], action=[[0.1, 0.2], [0.3, 0.4]])
    assert bt.read(rows, observation_space=box, action_space=box).spec.actions.high == (1, 1)
    with pytest.raises(LogError, match=r"column 'obs', row 2: .*outside the observation space"):
        bt.read(rows | {"obs": [[0, 0], [0, 2]]}, observation_space=box)
    with pytest.raises(LogError, match=r"column 'action', row 1: .*outside the action space"):
        bt.read(rows | {"action": [[3, 0], [0, 0]]}, action_space=box)
    with pytest.raises(LogError, match=r"has 2 values per row.*\(3,\)"):
        bt.read(rows, observation_space=spaces.Box(-1, 1, (3,)))
    by_name = spaces.Dict({"b": spaces.Discrete(4), "a": spaces.Box(0, 9, ())})
    cells = bt.read(table(b=[3, 0], a=[7, 8]), observation_space=by_name)
    assert cells.spec.features[0].categories == ("0", "1", "2", "3")


def test_normalized_actions_map_to_their_bounds_and_densities_follow():
    logs = bt.read(table(action=[-1, 0.5, 4.3], propensity=[1, 2, 3]), normalized_actions="10,30")
    assert logs.load().action[:, 0].tolist() == [10, 25, 30]
    assert logs.load().propensity == pytest.approx([0.1, 0.2, 0.3])
    assert (logs.spec.actions.low, logs.spec.actions.high) == ((10,), (30,))


def test_action_bounds_clip_and_say_so():
    logs = bt.read(table(action=[-7, 1, 9]), action_bounds="-2,2")
    assert logs.load().action[:, 0].tolist() == [-2, 1, 2] and warned(logs, "2 actions")


@pytest.mark.parametrize("value", [0, -0.69, 1.2])
def test_propensity_checks(value):
    with pytest.raises(LogError, match=rf"column 'propensity', row 2: {value} is not in \(0, 1\]"):
        bt.read(table(propensity=[0.5, value, 0.5]))
    assert bt.read(table(action=[0.1, 0.2], propensity=[2.5, 1])).load().propensity[0] == 2.5


def test_propensities_that_are_partly_missing_are_not_taken_as_one():
    logs = bt.read(table(propensity=[0.5, None]))
    assert np.isnan(logs.load().propensity[1]) and warned(logs, "1 of 2 rows have no 'propensity'")


@pytest.mark.parametrize(
    "allowed",
    [
        [["a", "b"], ["b", "c"]],
        ["a,b", "b|c"],
        [[True, True, False], [False, True, True]],
        [[1, 1, 0], [0, 1, 1]],
        [{"a": 1, "b": 1}, {"b": 1, "c": 1, "a": 0}],
    ],
)
def test_allowed_actions_as_lists_or_masks(allowed):
    logs = bt.read(table(action=["a", "c"], allowed=allowed), actions="a,b,c")
    assert logs.load().allowed.tolist() == [[True, True, False], [False, True, True]]
    with pytest.raises(LogError, match="row 2: the action taken, 'a', is not among the allowed"):
        bt.read(table(action=["a", "a"], allowed=allowed), actions="a,b,c")


def test_allowed_actions_match_labels_however_they_are_spelled(tmp_path):
    logs = bt.read(write(tmp_path, "action,allowed,reward\nTRUE,True|False,1\nfalse,FALSE,0\n"))
    assert logs.load().allowed.tolist() == [[True, True], [True, False]]


def test_a_broken_vector_in_a_csv_file_is_named_and_a_missing_one_is_missing(tmp_path):
    def read(cell):
        return bt.read(write(tmp_path, f'v,action,reward\n"[1, 2]",a,1\n{cell},b,1\n'))

    assert np.isnan(read("NA").load().features["v"][1]).all()
    with pytest.raises(LogError, match=r"column 'v', row 2: .* is not a list"):
        read('"[1,"')


def test_an_action_that_was_only_ever_allowed_is_a_label():
    assert bt.read(table(action=[0, 5], allowed=[[0, 2], [5]])).spec.actions.labels == (0, 2, 5)
    assert bt.read(table(action=[0, 0], allowed=[[1, 0, 1]] * 2)).spec.actions.labels == (0, 1, 2)


def test_frames_streams_and_dicts_read_alike():
    rows = table(episode=["u", "u", "v"], x=[1.5, None, 3], plan=["a", None, "b"], v=[[1.0, 2]] * 3)
    arrow = pa.table(rows)
    sources = [
        pd.DataFrame(rows).astype({"plan": "category"}).set_index("episode"),
        pl.DataFrame(arrow),
        pl.DataFrame(arrow).lazy(),
        arrow.to_reader(max_chunksize=1),
        iter(arrow.to_batches(2)),
        arrow.to_pylist(),
        rows | {"v": np.array(rows["v"])},
    ]
    for source in sources:
        assert by_identity(bt.read(source)) == by_identity(bt.read(arrow))
    with pytest.raises(LogError, match="'x' has 1 rows, but 'action' has 3"):
        bt.read(rows | {"x": [1]})


def test_a_format_of_ones_own(tmp_path, monkeypatch):
    def read(file, options):
        moves = file.local().read_text().split(options.read_option["between"])[1:]
        return Content(
            batches=[pa.table({"move": moves, "reward": [1] * len(moves)})],
            roles={"action": "move"},
        )

    monkeypatch.setattr(tables.format, "_registered", {})
    bt.register_format(
        Format(name="moves", detect=lambda file: file.head(5) == b"MOVES", read=read)
    )
    logs = bt.read(write(tmp_path, "MOVES/up/down"), read_option={"between": "/"})
    assert (logs.format, taken(logs)) == ("moves", ["up", "down"])


@pytest.fixture(scope="module")
def trained():
    rows = {"user": list("aab"), "at": [1, 2, 1], "Code": ["7", "x", "7"], "x": [1, 2, 3]}
    rows |= {"offer": ["7", "mail", "7"], "spend": [1, 2, 3], "p": [0.5] * 3}
    return bt.read(rows, episode="user", time="at", action="offer", reward="spend", propensity="p")


def test_remembered_roles_and_kinds_fit_a_later_log(tmp_path, trained):
    later = write(tmp_path, "USER,at,x,code,new,offer,spend\nc,1,5,7,0,7,1\n")
    logs = read_for(later, trained.options, trained.spec)
    assert (kinds(logs), taken(logs)) == ({"Code": "category", "x": "number"}, ["7"])
    assert logs.load().key.tolist() == ["c"]
    with pytest.raises(LogError, match="needs the feature 'x'"):
        read_for(
            write(tmp_path, "user,at,code,offer,spend\nc,1,7,7,1\n"), trained.options, trained.spec
        )


def test_rows_to_act_on_need_only_features_and_keep_their_order(tmp_path, trained):
    path = write(
        tmp_path, "user,at,Code,x,note\nb,2,7,1.50,007\na,1,7,2,\nb,1,new,3,\nb,1,new,3,\n"
    )
    rows = read_rows(path, trained.options, trained.spec)
    assert rows.columns["x"].tolist() == [1.5, 2, 3, 3]
    assert (rows.order.tolist(), rows.offsets.tolist()) == ([1, 2, 3, 0], [0, 1, 4])
    assert (rows.spelled["x"][0].as_py(), rows.table["note"][0].as_py()) == ("1.50", "007")
    assert rows.action is None
    logged = read_rows(
        {"Code": ["7"] * 3, "x": [1] * 3, "offer": ["mail", "sms", None]},
        trained.options,
        trained.spec,
    )
    assert (logged.action.tolist(), logged.order) == ([1, -1, -1], None)


def test_raw_rows_read_from_parquet_as_their_source_does(tmp_path):
    path = write(
        tmp_path, "episode;time;x;action;reward\n007;03/04/2026;1,5;07;1\n007;14/04/2026;2;7;2\n"
    )
    rows, times = raw_rows(path, ReadOptions())
    assert times.astype("M8[D]").astype(str).tolist() == ["2026-04-03", "2026-04-14"]
    for row in range(2):
        pq.write_table(rows.slice(row, 1), tmp_path / f"{row}.parquet")
    assert by_identity(bt.read(tmp_path / "*.parquet")) == by_identity(bt.read(path))


def test_a_forgotten_action_flag_lists_the_columns_and_guesses_none():
    with pytest.raises(LogError, match=r"with --action\. The columns are: region, promo"):
        bt.read({"region": ["north"], "promo": ["a"]})
