import csv
import json
from datetime import UTC, datetime

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backtrail.logs import read
from backtrail.logs.writers import write_table
from backtrail.spec import OptionError
from backtrail.tables.escaping import escape, unescape

RISKY = ["=1+1", "+A1", "-A1", "@SUM(A1)", "'=quoted"]
TABLE = pa.table({"=x": [0.1 + 0.2] * 7, "action": [*RISKY, "-5", "it's"], "reward": range(7)})


@given(st.lists(st.none() | st.text("'=+-@ \t\r1.a", max_size=4), max_size=8))
def test_escaping_can_be_undone(cells):
    escaped, count = escape(pa.array(cells, pa.string()))
    assert unescape(escaped).to_pylist() == cells
    assert count == sum(a != b for a, b in zip(cells, escaped.to_pylist(), strict=True))
    for cell in escaped.drop_null().to_pylist():
        assert not cell.startswith(("=", "@", "\t", "\r"))
        assert not cell.startswith(("+", "-")) or abs(float(cell)) >= 0


def test_csv_text_cannot_run_unless_escaping_is_off(tmp_path):
    def cells():
        with (tmp_path / "a.csv").open() as stream:
            header, *rows = csv.reader(stream)
        return [header[0], *(row[1] for row in rows)]

    assert write_table(TABLE, tmp_path / "a.csv") == 6
    assert cells() == ["'=x", *(f"'{cell}" for cell in RISKY), "-5", "it's"]
    assert write_table(TABLE, tmp_path / "a.csv", escape=False) == 0
    assert cells() == ["=x", *TABLE["action"].to_pylist()]


def test_a_workbook_holds_no_formula_and_keeps_long_ids(tmp_path):
    table = TABLE.append_column("id", pa.array([10**17 + 1] * 7))
    write_table(table, tmp_path / "a.xlsx", escape=False)
    rows = list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.rows)
    assert {cell.data_type for row in rows for cell in row} == {"s", "n"}
    assert [cell.value for cell in rows[1]] == [0.1 + 0.2, "=1+1", 0, "100000000000000001"]


@pytest.mark.parametrize(
    "suffix", ["csv", "tsv.gz", "csv.zst", "jsonl", "jsonl.zip", "parquet", "arrow", "xlsx"]
)
def test_text_reads_back_unchanged(tmp_path, suffix):
    write_table(TABLE, tmp_path / f"a.{suffix}")
    episodes = read(tmp_path / f"a.{suffix}").load()
    labels = episodes.spec.actions.labels
    assert [labels[action] for action in episodes.action] == TABLE["action"].to_pylist()
    assert episodes.features["=x"] == pytest.approx([0.3] * 7)


@given(st.lists(st.tuples(st.text(), st.lists(st.floats(allow_infinity=False, allow_nan=False)))))
def test_json_lines_are_what_python_reads(tmp_path_factory, cells):
    rows = [{"text": text, "inner": {"values": values}} for text, values in cells]
    kinds = {"text": pa.string(), "inner": pa.struct({"values": pa.list_(pa.float64())})}
    path = tmp_path_factory.mktemp("json") / "a.jsonl"
    write_table(pa.Table.from_pylist(rows, pa.schema(kinds)), path)
    assert [json.loads(line, parse_int=float) for line in path.read_bytes().splitlines()] == rows


def test_nested_cells_and_times_in_csv(tmp_path):
    row = {"obs": {"v": [1.5, None], "n": float("nan")}, "at": datetime(2026, 3, 2, tzinfo=UTC)}
    write_table(pa.Table.from_pylist([row]), tmp_path / "a.csv")
    expected = '"obs.v","obs.n","at"\n"[1.5,null]",,2026-03-02 00:00:00Z\n'
    assert (tmp_path / "a.csv").read_text() == expected


def test_a_refusal_leaves_the_old_file(tmp_path):
    (tmp_path / "a.xlsx").write_text("old")
    with pytest.raises(OptionError, match="column 'text', row 2: xlsx cannot hold"):
        write_table(pa.table({"text": ["fine", "bell\a"]}), tmp_path / "a.xlsx")
    with pytest.raises(OptionError, match=r"Did you mean '\.parquet'"):
        write_table(TABLE, tmp_path / "a.parquett")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
