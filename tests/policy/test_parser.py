"""A row means the same as a dict, in a frame and in a file."""

import datetime as dt
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import backtrail as bt
from backtrail.coding.raw import RawCoding
from backtrail.logs.rows import read_rows
from backtrail.policy import Policy, Regression, RowError
from backtrail.policy.parser import RowParser
from backtrail.policy.plain import ODD, PlainValues
from backtrail.regression import AdditiveModel, Lookup
from backtrail.spec import DiscreteActions, Feature, LogSpec, ReadOptions, spell
from backtrail.tables.options import TableOptions
from tests.policy.examples import LABELS, MEMBER, PLACE, PLAN, X, make_coding
from tests.serving.conftest import running

QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)
OPTIONS = st.sampled_from(
    [
        {},
        {"timezone": "Asia/Tokyo"},
        {"timezone": "Europe/Paris"},
        {"decimal": ","},
        {"missing": "-999,none"},
        {"date_format": "%Y-%d-%m"},
    ]
)
NUMBERS = st.one_of(
    st.floats(),
    st.integers(),
    st.booleans(),
    st.floats(width=32).map(np.float32),
    st.sampled_from([None, 0, 1, 1.0, -999, -999.0, 20260331, 45000, np.int64(3), np.True_]),
)
TIMES = st.datetimes(dt.datetime(1970, 1, 2), dt.datetime(2029, 12, 31)) | st.sampled_from(
    [dt.datetime(2026, 10, 25, 2, 30), dt.datetime(2026, 3, 29, 2, 30), dt.datetime(2026, 3, 4)]
)
ZONES = st.sampled_from(["", "Z", "+09:00", "-03:30"])
CELLS = {
    "number": (X, NUMBERS | st.from_regex(r"-?[0-9]{1,4}(\.[0-9]{1,5})?", fullmatch=True)),
    "time": (
        X,
        TIMES
        | TIMES.map(dt.datetime.date)
        | st.builds(
            lambda time, parts, zone: time.isoformat(timespec=parts) + zone,
            TIMES,
            st.sampled_from(["minutes", "seconds", "milliseconds"]),
            ZONES,
        ),
    ),
    "boolean": (MEMBER, NUMBERS),
    "category": (PLAN, NUMBERS | st.sampled_from(["free", " paid ", "", "none", "é", "7.0"])),
    "vector": (PLACE, st.none() | st.lists(st.floats() | st.none(), min_size=1, max_size=2)),
}


@pytest.mark.parametrize("kind", CELLS)
@QUICK
@given(data=st.data(), read_option=OPTIONS)
def test_a_plain_value_is_read_as_a_table_reads_it(kind, data, read_option):
    (feature, cells), options = CELLS[kind], ReadOptions(format="csv", read_option=read_option)
    cell = data.draw(cells)
    if PlainValues(TableOptions.of(options)).reader(feature)(cell, feature) is ODD:
        return
    spec, coding = LogSpec(features=(feature,), actions=LABELS), make_coding((feature,))
    (fast,) = RowParser(coding, options, LABELS).values([{feature.name: cell}])
    table = read_rows({feature.name: [cell]}, options, spec)
    raw = RawCoding.unscaled((feature,), LABELS).encode(table.columns, 1, table.features)
    (slow,) = raw[f"raw:{feature.name}"]
    if kind == "category":
        assert fast["plan"] == coding.category("plan", slow)
    else:
        np.testing.assert_allclose(np.array(fast[feature.name], float), slow, rtol=1e-15)


@QUICK
@given(
    labels=st.sampled_from([("a", "b", "c"), (0, 1), (0, 1, 2), (1, 2, 3)]),
    field=st.sampled_from(["open", "action_mask"]),
    data=st.data(),
)
def test_a_plain_mask_is_read_as_a_table_reads_it(labels, field, data):
    size, actions = len(labels), DiscreteActions(labels=labels)
    flags = st.lists(st.booleans(), min_size=size, max_size=size).filter(any)
    cell = data.draw(
        st.lists(st.sampled_from(labels), min_size=size if "mask" in field else 1, unique=True)
        | flags
        | flags.map(lambda own: [*map(int, own)])
        | flags.map(lambda own: dict(zip(map(spell, labels), own, strict=True)))
    )
    fast = RowParser(make_coding((), actions), ReadOptions(), actions).allowed([cell], field)
    spec = LogSpec(features=(), actions=actions)
    slow = read_rows({field: [cell]}, ReadOptions(allowed=field), spec).allowed
    assert fast.masks().tolist() == slow.tolist()


def test_two_parsers(tmp_path, cli):
    """Midnight of 2 March in Tokyo is 15:00 UTC the day before, and padding makes no category."""
    noon = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC).timestamp()
    features = (
        Feature(name="joined", kind="number"),
        Feature(name="town", kind="category", categories=("Lyon", "Paris")),
    )
    coding = make_coding(features, centre=noon, scale=3600.0)
    paris = Lookup(0, np.array([0, 0, 0, 1], np.float32))
    model = AdditiveModel(np.zeros(3), np.array([[1.0, 0, 0], [0, 1, 0]]), lookups=(paris,))
    options = ReadOptions(format="csv", read_option={"timezone": "Asia/Tokyo"})
    policy = Policy.of(coding, Regression(model), read_options=options)
    policy.save(tmp_path / "policy")
    for joined in ("2026-03-02", "2 March 2026", dt.datetime(2026, 3, 2)):
        row = {"joined": joined, "town": " Paris "}
        assert policy.agents.parsers["default"].values([row])[0]["town"] == "Paris"
        pd.DataFrame([row]).to_csv(tmp_path / "rows.csv", index=False)
        cli(
            "act",
            *(tmp_path / "policy", tmp_path / "rows.csv"),
            "--scores",
            "--out",
            tmp_path / "out.csv",
        )
        for answer in (
            policy.act(row, scores=True),
            policy.act([row] * 3, scores=True)[2],
            policy.act(pd.DataFrame([row]), scores=True),
            policy.act({k: [v] * 256 for k, v in row.items()}, scores=True),
            policy.act({k: [v] * 257 for k, v in row.items()}, scores=True),
            pd.read_csv(tmp_path / "out.csv"),
        ):
            assert set(np.ravel(answer["score_a"])) == {3}
            assert set(np.ravel(answer["score_b"])) == {1}
    with running(tmp_path / "policy", sample=True) as client:
        for joined in ("2026-03-02", "2 March 2026"):
            (decision,) = client.act({"joined": joined, "town": " Paris "}, probabilities=True)
            odds = [
                decision["probabilities"][label] / decision["probabilities"]["c"] for label in "ab"
            ]
            assert np.log(odds) == pytest.approx([3, 1])


def test_an_odd_cell_is_named_by_its_row_among_all():
    parser = RowParser(make_coding(), ReadOptions(), LABELS)
    assert parser.values([{"x": 1}, {"x": "12%"}, {"x": math.nan}]) == [
        {"x": 1},
        {"x": 0.12},
        {"x": None},
    ]
    with pytest.raises(bt.BacktrailError, match=r"^Row 4, 'x': 'soon' is not a number"):
        parser.values([{"x": 1}, {"x": "12%"}, {"x": 2}, {"x": "soon"}])


@pytest.mark.parametrize(
    "odd",
    [
        {},
        {"x": "2,5"},
        {"x": True},
        {"member": 1},
        {"plan": " paid"},
        {"plan": ""},
        {"plan": 7},
        {"place": None},
        {"place": [None, 1]},
    ],
)
def test_many_rows_are_read_by_column_as_they_are_one_by_one(odd):
    parser = RowParser(make_coding((X, MEMBER, PLACE, PLAN)), ReadOptions(), LABELS)
    rows = [
        {"x": 1, "member": False, "place": [0.5, 2], "plan": "new"},
        {"x": None, "member": None, "place": [1, 2], "plan": None},
        {"x": 0.25, "member": True, "place": [3, 4], "plan": "free"} | odd,
    ]
    columns, by_row = parser.columns(rows), parser.values(rows)
    assert columns.pop("plan") == [row["plan"] for row in by_row]
    for name, column in columns.items():
        expected = np.array([row[name] for row in by_row], float)
        np.testing.assert_array_equal(np.array(column, float).ravel(), expected.ravel())
    with pytest.raises(RowError, match="Row 4, 'member'"):
        parser.columns([*rows, rows[0] | {"member": 2}])
