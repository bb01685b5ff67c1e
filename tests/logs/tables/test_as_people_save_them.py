"""Each untidy file gives what the clean one does, or an error that says what to do."""

import contextlib
import gzip
import io
import json
import unicodedata
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import backtrail as bt
from backtrail.logs.ingest import survey
from backtrail.spec import BacktrailError, LogError, OptionError
from tests.logs.tables.helpers import by_identity, table, taken, warned, write

ROLES = {"episode": "user", "time": "sent_at", "action": "offer", "reward": "spend"}
CLEAN = """\
user,sent_at,plan,score,offer,spend,terminated
007,2026-03-14 09:30:00,café,0.25,email,1250.5,false
007,2026-03-02 21:05:00,free,-2.5,push,0,false
123456789012345678,2026-03-04 00:00:00,free,12,push,3,true
123456789012345679,2026-03-04 00:00:00,café,1,email,7,false
"""


def changed(*pairs, text=CLEAN):
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


def dates(*spellings):
    clean = ["2026-03-14 09:30:00", "2026-03-02 21:05:00", "2026-03-04 00:00:00"]
    return changed(*zip(clean, spellings, strict=True))


EUROPEAN = changed((",", ";"), (".", ","))
UNTIDY = {
    "semicolons and decimal commas": EUROPEAN,
    "thousands points": changed(("1250,5", "1.250,5"), text=EUROPEAN),
    "thousands commas": changed(("1250.5", '"$1,250.50"')),
    "accountants' minus": changed(("-2.5", "(2.5)")),
    "tabs": changed((",", "\t")),
    "spaces": changed((",", " , ")),
    "separator line": "sep=|\n" + changed((",", "|")),
    "byte-order mark": "\ufeff" + changed(("\n", "\r\n")),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "title rows": "Spring campaign,,,,,,\nExported: today\n\n" + CLEAN,
    "blank rows": changed(("0,false\n", "0,false\n\n,,,,,,\n   \n")),
    "closing separators": changed(("\n", ",\n")),
    "totals": CLEAN + "Total,,,,,1260.5,\n",
    "header again": changed(("true\n", "true\n" + CLEAN.splitlines()[0] + "\n")),
    "header case": changed(("user,sent_at", " USER ,Sent At"), ("spend,term", "Spend,Term")),
    "yes and no": changed(("true", "Yes"), ("false", "no")),
    "ones and blanks": changed(("true", "1"), ("false", "")),
    "day first": dates("14/03/2026 09:30", "2/3/2026 21:05", "04/03/2026"),
    "month first": dates("3/14/26 9:30 AM", "3/2/26 9:05 PM", "3/4/26 12:00 AM"),
    "dots": dates("14.03.2026 09:30", "02.03.2026 21:05", "04.03.2026"),
    "month names": dates("14 Mar 2026 09:30", '"March 2, 2026 21:05"', "4-Mar-26"),
    "offsets": dates(
        "2026-03-14T11:30:00+02:00", "2026-03-02T21:05:00Z", "2026-03-03T19:00:00-0500"
    ),
    "mixed zones": dates(
        "2026-03-14 15:00 +05:30", "2026-03-02 21:05:00 UTC", "2026-03-04 01:00 Europe/Paris"
    ),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    logs = bt.read(write(tmp_path_factory.mktemp("clean"), CLEAN), **ROLES)
    assert logs.load().key.tolist() == ["007", "123456789012345678", "123456789012345679"]
    assert logs.load().reward.tolist() == [0, 1250.5, 3, 7]
    assert logs.warnings == []
    return by_identity(logs)


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_file_reads_as_the_clean_one(tmp_path, clean, name):
    content = UNTIDY[name]
    (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert by_identity(bt.read(tmp_path / "log", **ROLES)) == clean


def workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets:
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def typed_frame():
    return pd.read_csv(io.StringIO(CLEAN), dtype={"user": str}, parse_dates=["sent_at"])


def test_a_workbook_with_a_cover_sheet_and_a_title(tmp_path, clean):
    frame = typed_frame()
    rows = [["Spring campaign"], [], list(frame), *map(list, frame.itertuples(index=False))]
    (path := tmp_path / "log.xlsx").write_bytes(workbook(("Cover", [["Read me"]]), ("Log", rows)))
    assert by_identity(bt.read(path, **ROLES)) == clean
    with pytest.raises(LogError, match=r"no sheet 'Lag'. Did you mean 'Log'"):
        bt.read(path, read_option={"sheet": "Lag"}, **ROLES)


def test_columns_change_order_case_and_type_from_file_to_file(tmp_path, clean):
    frame = typed_frame()
    frame[:1].to_csv(tmp_path / "1.csv", index=False)
    frame[1:2].iloc[:, ::-1].to_json(
        tmp_path / "2.jsonl", orient="records", lines=True, date_format="iso"
    )
    third = frame[2:].astype({"user": "int64", "spend": "int32", "score": str, "terminated": int})
    third.rename(columns=str.upper).to_parquet(tmp_path / "3.parquet")
    assert by_identity(bt.read(tmp_path, **ROLES)) == clean


def test_spark_folder_with_partitions_markers_and_int96_times(tmp_path, clean):
    for plan, part in typed_frame().groupby("plan"):
        (folder := tmp_path / f"plan={plan}").mkdir()
        rows = pa.Table.from_pandas(part.drop(columns="plan"), preserve_index=False)
        pq.write_table(rows, folder / "part-0.parquet", use_deprecated_int96_timestamps=True)
    (tmp_path / "_SUCCESS").touch()
    assert by_identity(bt.read(tmp_path, features="plan,score", **ROLES)) == clean


def test_an_ambiguous_date_names_the_option_that_settles_it(tmp_path):
    path = write(tmp_path, "time,action,reward\n03/04/2026,a,1\n")
    with pytest.raises(
        LogError, match=r"'time', row 1: '03/04/2026' is an ambiguous.*day_first=true"
    ):
        bt.read(path)
    for option, expected in [
        ({"day_first": "true"}, datetime(2026, 4, 3)),
        ({"day_first": "false"}, datetime(2026, 3, 4)),
        ({"date_format": "%m/%d/%Y"}, datetime(2026, 3, 4)),
        ({"day_first": True, "timezone": "Europe/Paris"}, datetime(2026, 4, 2, 22)),
    ]:
        assert bt.read(path, read_option=option).load().time.tolist() == [expected]
    with pytest.raises(LogError, match="row 2: '2026-02-30' is not a date"):
        bt.read(write(tmp_path, "time,action,reward\n2026-02-03,a,1\n2026-02-30,a,1\n"))


def test_an_ambiguous_number_is_settled_by_its_file_or_by_an_option(tmp_path):
    def reward(x, **option):
        path = write(tmp_path, f"x;action;reward\n{x};a;1,250\n")
        return bt.read(path, read_option=option).load().reward[0]

    assert (reward("0,5"), reward("0.5"), reward("1", decimal=",")) == (1.25, 1250, 1.25)
    with pytest.raises(LogError, match=r"'reward', row 1: '1,250' could have .*decimal=comma"):
        reward("1")


def test_ids_that_a_spreadsheet_rounded_are_refused(tmp_path):
    with pytest.raises(LogError, match=r"row 1: .* has been rounded"):
        bt.read(write(tmp_path, "episode,action,reward\n1.23457E+17,a,1\n"))


def test_a_type_is_not_decided_by_the_first_rows(tmp_path):
    path = write(tmp_path, "action,reward\n" + "7,1\n" * 600_000 + "007,0.5\n")
    assert bt.read(path).spec.actions.labels == ("007", "7")


def test_a_second_delivery_counts_once_and_empty_files_are_skipped(tmp_path):
    for name, text in {
        "a": "action,reward\na,1\na,1\n",
        "empty": "",
        "header": "action,reward\n",
    }.items():
        write(tmp_path, text, f"{name}.csv")
    write(tmp_path, (tmp_path / "a.csv").read_text(), "a (1).csv")
    logs = bt.read(tmp_path)
    assert logs.rows == 2
    assert all(warned(logs, words) for words in ("counted once", "empty.csv", "header.csv"))
    for name in ("empty.csv", "header.csv"):
        with pytest.raises(LogError, match=f"no rows.*{name}"):
            bt.read(tmp_path / name)


@pytest.mark.parametrize("to", ["csv", "xlsx"])
def test_formulas_that_we_write_read_back_unchanged(tmp_path, to):
    labels = ["=1+1", "@here", "-cheap", "'=quoted", "plain"]
    notes = bt.read(table(action=labels)).write(tmp_path / f"out.{to}", to)
    assert taken(bt.read(tmp_path / f"out.{to}")) == labels
    assert any("4" in note and "escape" in note for note in notes)


def test_quotes_in_names_and_paths_stay_text(tmp_path):
    name = 'x"; DROP TABLE keys; --'
    frame = pd.DataFrame(table(**{name: [2, 1, 2], "it's": [3, 2, 1]}))
    frame.to_csv(path := tmp_path / 'o\'brien "log".csv', index=False)
    assert bt.read(path, episode=[name], time="it's").load().time.tolist() == [2, 1, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,action,reward\n1,a,1\n2,a,1\n3,a", "row 3: 2 cells, where the header has 3"),
        ('action,reward,x\na,1,"open\nb,2,c\n', "quote before .* is never closed"),
        ("x,action,reward\n1,5,a,1\n", "row 1: 4 cells, where the header has 3"),
        ("x,x,action,reward\n1,2,a,1\n", "2 columns are named 'x'"),
        ('{"action": 1, "reward": 1}\n{"action": 1, "rew', "line 2: not valid JSON"),
        ('{"action": 1, "reward": 1, "x": ' + "[" * 5000 + "]" * 5000 + "}", "nested more than"),
        ("action,reward,terminated\na,1,maybe\n", "row 1: 'maybe' is not a flag"),
    ],
    ids=[
        "cut off",
        "open quote",
        "stray comma",
        "same names",
        "cut-off JSON",
        "deep JSON",
        "odd flag",
    ],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    with pytest.raises(LogError, match=rf"log\.csv.*{message}"):
        bt.read(write(tmp_path, text))


def test_limits_on_labels(monkeypatch):
    monkeypatch.setattr(survey, "MAX_LABELS", 2)
    monkeypatch.setattr(survey, "MAX_CATEGORIES", 2)
    with pytest.raises(LogError, match="limit of 2 labels"):
        bt.read(table(action=list("abc")))
    with pytest.raises(LogError, match=r"limit of 2 different values.*--ignore name"):
        bt.read(table(name=list("abc")))


def test_an_unknown_reader_option_gets_the_closest(tmp_path):
    with pytest.raises(OptionError, match="Did you mean 'delimiter'"):
        bt.read(write(tmp_path, CLEAN), read_option={"delimeter": ";"}, **ROLES)


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("valid"), typed_frame()
    bt.read(frame, **ROLES).write(folder / "store.parquet")
    records = json.loads(frame.assign(v=[[1, 2]] * 4).to_json(orient="records", date_format="iso"))
    return folder, {
        "csv": CLEAN.encode(),
        "jsonl": "\n".join(map(json.dumps, records)).encode(),
        "parquet": frame.to_parquet(),
        "xlsx": workbook(("Log", [list(frame), *map(list, frame.itertuples(index=False))])),
        "store": (folder / "store.parquet").read_bytes(),
    }


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "xlsx", "store"])
@settings(max_examples=30)
@given(
    where=st.floats(0, 1),
    length=st.sampled_from([0, 1, 1, 1, 9, 10**6]),
    junk=st.binary(max_size=2),
)
def test_a_damaged_file_gives_a_result_or_a_clear_error(valid_files, format, where, length, junk):
    folder, content = valid_files[0], valid_files[1][format]
    at = int(where * len(content))
    (folder / "damaged").write_bytes(content[:at] + junk + content[at + length :])
    with contextlib.suppress(BacktrailError):
        assert 0 < bt.read(folder / "damaged", **ROLES).summary()["rows"] <= 5
