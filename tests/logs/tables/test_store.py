"""The episode store, and logs that do not fit in memory."""

import gc
import pickle
import tempfile

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import backtrail as bt
from backtrail.logs import read_for
from backtrail.logs.ingest import ordering
from backtrail.logs.store import StoreWriter, layout
from backtrail.spec import LogError, OptionError
from tests.logs.tables.helpers import by_identity, ends, kinds, table, taken, warned

ROLES = {"episode": "user", "time": "at", "extras": "note,logits"}


def rich_rows(count=60, seed=0):
    rng = np.random.default_rng(seed)
    action = rng.choice(["a", "b"], count)
    return {
        "user": rng.integers(0, max(count // 5, 1), count).astype(str),
        "at": np.datetime64("2026-03-02") + rng.permutation(count).astype("m8[h]"),
        "agent": rng.choice(["p", "q"], count),
        "step": np.where(rng.random(count) < 0.1, np.nan, rng.random(count)),
        "Reward": rng.random(count) < 0.5,
        "plan": [["free", "paid", None][i] for i in rng.integers(0, 3, count)],
        "camera": rng.integers(0, 256, (count, 2, 2, 3), np.uint8),
        "action": action,
        "allowed": [[taken, "c"] for taken in action.tolist()],
        "reward": rng.normal(size=count),
        "propensity": rng.uniform(0.1, 1, count),
        "terminated": rng.random(count) < 0.2,
        "truncated": rng.random(count) < 0.1,
        "note": rng.choice(["x", "y"], count),
        "logits": rng.random((count, 2)),
    }


@pytest.mark.parametrize("name", ["store", "store.parquet"])
def test_a_store_reads_back_the_same_without_sorting(tmp_path, monkeypatch, name):
    logs = bt.read(rich_rows(), **ROLES)
    logs.write(tmp_path / name)
    monkeypatch.delattr(ordering, "_sorted_positions")
    for again in (bt.read(tmp_path / name), bt.read(tmp_path / name, memory=100, **ROLES)):
        assert (again.format, again.options, again.agents) == ("store", logs.options, ("p", "q"))
        assert by_identity(again) == by_identity(logs)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (table(x=[1, 5, 6], next_x=[2, 6, 7], terminated=[0, 0, 0]), {}),
        (table(action=[[0.5, 1], [2, 3]]), {"action_bounds": "0,4"}),
        (table(action=[[0, 1], [2, 3]]), {"action_kind": "discrete"}),
        (table(a=["x", "y"], b=[1, 2]), {"action": "a,b"}),
        (table(a=["x", "y"], b=[0.5, 2]), {"action": "a,b"}),
        (table(a=[0.1, 0.2], b=[0.5, 2]), {"action": "a,b"}),
        (
            table(episode=[1, 1, 2], time=[0, 3, 1], code=["1.5", "2", "2"]),
            {"gamma_per": 2, "categories": "code"},
        ),
    ],
)
def test_every_kind_of_log_survives_a_store_and_a_second_reading(tmp_path, rows, options):
    logs = bt.read(rows, **options)
    logs.write(tmp_path / "store")
    assert by_identity(bt.read(tmp_path / "store")) == by_identity(logs)
    assert by_identity(bt.read(tmp_path / "store", time_limit=99)) == by_identity(logs)


def test_duckdb_and_pandas_open_a_store_as_it_is(tmp_path):
    rows = rich_rows()
    logs = bt.read(rows, **ROLES)
    logs.write(tmp_path / "store")
    relation = duckdb.read_parquet(str(tmp_path / "store"))
    [(episodes, total)] = relation.aggregate("count(DISTINCT episode), sum(reward)").fetchall()
    assert (episodes, total) == (logs.episodes, pytest.approx(rows["reward"].sum()))
    frame = pd.read_parquet(tmp_path / "store").sort_values("time")
    assert frame["action"].tolist() == rows["action"][np.argsort(rows["at"])].tolist()


def test_other_options_apply_to_a_store_and_a_policys_own_do_not_apply_twice(tmp_path):
    rows = table(
        user=list("aab"), x=[1, 2, 3], y=[0, 1, 0], action=[-1, 0.5, 1], terminated=[0, 0, 0]
    )
    logs = bt.read(rows, episode="user", normalized_actions="0,8")
    logs.write(tmp_path / "store")
    changed = bt.read(tmp_path / "store", ignore="y", ends="terminated")
    assert (kinds(changed), ends(changed)) == ({"x": "number"}, ["terminated"] * 2)
    assert changed.options.episode == ("user",)
    again = read_for(tmp_path / "store", logs.options, logs.spec)
    assert again.load().action[:, 0].tolist() == changed.load().action[:, 0].tolist() == [0, 6, 8]


def test_a_store_replaces_only_a_store(tmp_path):
    logs = bt.read(table(x=[1, 2]))
    for _ in range(2):
        logs.write(tmp_path / "store")
    (tmp_path / "spark").mkdir()
    pq.write_table(pa.table({"x": [1]}), theirs := tmp_path / "spark" / "part-00000.parquet")
    for path in (theirs, theirs.parent, tmp_path):
        with pytest.raises(OptionError, match="is not an episode store"):
            logs.write(path)
    assert pq.read_table(theirs).num_rows == 1


def test_a_newer_store_gets_a_plain_error(tmp_path, monkeypatch):
    bt.read(table(x=[1])).write(tmp_path / "store")
    monkeypatch.setattr(layout, "VERSION", 0)
    with pytest.raises(LogError, match=r"format version 2.*Upgrade"):
        bt.read(tmp_path / "store")


def test_rolling_files_each_open_and_together_merge_their_labels(tmp_path):
    StoreWriter(tmp_path).append(bt.read(table(plan=["x", "y"], action=["a", "b"])).load())
    (tmp_path / ".part-00001.parquet.partial").write_bytes(b"PAR1 and then the kill")
    StoreWriter(tmp_path, compression="zstd").append(
        bt.read(table(plan=["z", "x"], action=["c", "a"])).load()
    )
    logs = bt.read(tmp_path)
    assert (taken(logs), logs.to_arrow()["plan"].to_pylist()) == (list("abca"), list("xyzx"))
    assert [bt.read(path).rows for path in tmp_path.glob("part-*")] == [2, 2]


def test_a_store_that_lacks_a_file_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("backtrail.episodes.blocks.BLOCK_ROWS", 1)
    bt.read(table(x=range(20))).write(tmp_path / "store")
    (tmp_path / "store" / "part-00001.parquet").unlink()
    assert warned(bt.read(tmp_path / "store"), "Only 1 of the store's 2 files")


@pytest.mark.parametrize(
    "options",
    [
        ROLES,
        ROLES | {"idle": "2d"},
        {"time": "at", "ignore": "user"},
        {"time": "at", "agent": "none"},
        {"time": "none", "agent": "none", "time_limit": 4},
        {"terminated": "none", "truncated": "none"},
    ],
    ids=["keyed", "idle", "agents only", "by time", "by file order", "bandit"],
)
def test_logs_that_spill_hold_what_logs_in_memory_do(tmp_path, options):
    for day in range(3):
        rows = rich_rows(200, seed=day)
        pd.DataFrame(
            {k: v for k, v in rows.items() if k != "camera"} | {"logits": rows["logits"].tolist()}
        ).to_parquet(tmp_path / f"{day}.parquet")
    held, spilled = bt.read(tmp_path, **options), bt.read(tmp_path, memory="100kB", **options)
    assert held.in_memory and not spilled.in_memory and len(spilled.block_rows) > 3
    assert by_identity(spilled) == by_identity(held)
    assert spilled.warnings == held.warnings
    assert spilled.summary()["mean_return"] == pytest.approx(held.summary()["mean_return"])


def test_logs_on_disk_split_and_select_lazily_and_clean_up_after_themselves(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = rich_rows(300)
    spilled, held = bt.read(rows, memory="50kB", **ROLES), bt.read(rows, **ROLES)
    first, rest = spilled.split(0.7, seed=2)
    del spilled
    assert not first.in_memory and first.rows + rest.rows == 300
    assert by_identity(pickle.loads(pickle.dumps(first))) == by_identity(held.split(0.7, seed=2)[0])
    assert rest.select(lambda episodes: episodes.lengths > 999).load().rows == 0
    del first, rest
    gc.collect()
    assert not any(tmp_path.iterdir())
