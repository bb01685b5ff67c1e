"""Ordinary files that are easy to misread, each also in another language, unit or separator."""

import inspect
import json
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import backtrail as bt
from backtrail.episodes.hashing import hash_text
from backtrail.logs import read_rows
from backtrail.spec import LogError, ReadOptions

from .helpers import by_identity, ends, kinds, steps, table, taken, targets, warned, write

pytestmark = pytest.mark.filterwarnings("ignore::backtrail.spec.BacktrailWarning")


def csv(folder, *cells, delimiter=";", name="log.csv"):
    """A file with these cells as both its reward and its feature `x`."""
    rows = [("x", "action", "reward"), *((cell, "a", cell) for cell in cells)]
    return write(folder, "".join(delimiter.join(row) + "\n" for row in rows), name)


def rewards(source, **options):
    return bt.read(source, **options).load().reward.tolist()


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        (["980 €", "1.250 €", "12.400 €"], ";"),
        (["Rp 980", "Rp 1.250", "Rp 12.400"], ","),
        (["980", "1.250", "12.400"], "\t"),
        (["1.250", "12.400"], ";"),
    ],
)
def test_thousands_point(tmp_path, cells, delimiter):
    path = csv(tmp_path, *cells, delimiter=delimiter)
    with pytest.raises(LogError, match=r"1\.250.*thousands point.*decimal=comma"):
        bt.read(path)
    assert rewards(path, read_option={"decimal": "comma"})[-2:] == [1250, 12400]


def test_thousands_point_beside_other_files_and_in_acting(tmp_path):
    logs = bt.read(csv(tmp_path, "1.250,50", "1.250", delimiter="\t", name="1.csv"))
    assert logs.load().reward.tolist() == [1250.5, 1250]
    alone = csv(tmp_path, "1.250", delimiter="\t", name="2.csv")
    with pytest.raises(LogError, match=r"2\.csv.*thousands point"):
        bt.read(tmp_path)
    with pytest.raises(LogError, match="thousands point"):
        read_rows(alone, logs.options, logs.spec)


def test_thousands_point_beside_a_column_with_decimal_points(tmp_path):
    with pytest.raises(LogError, match="thousands point"):
        bt.read(write(tmp_path, "x;action;reward\n0.5;a;980 €\n0.25;a;1.250 €\n"))


def test_three_decimals_stay_decimals(tmp_path):
    assert rewards(csv(tmp_path, "1.250", "12.400", delimiter=",")) == [1.25, 12.4]
    assert rewards(csv(tmp_path, "1.125", "12", delimiter=",")) == [1.125, 12]
    assert rewards(csv(tmp_path, "1.250", "0.400")) == [1.25, 0.4]


@pytest.mark.parametrize(
    "cells",
    [
        ["R$ 19.90", "-R$ 5.00", "R$ 0.00"],
        ["19,90 kr", "-5 kr", "0"],
        ["19.90 EUR", "(5.00 EUR)", "0.00 EUR"],
        [" $ 19.90 ", " $ (5.00)", " $ -   "],
        ["19,9 руб.", "−5 руб.", "- руб."],
        ["Fr. 19.90", "Fr. -5.-", "Fr. 0.00"],
        ["19.9元", "-5元", "0元"],
        ["١٩٫٩ ر.س", "-٥ ر.س", "٠ ر.س"],
        ["%1990", "-%500", "%0"],
    ],
)
def test_unit_marks(tmp_path, cells):
    logs = bt.read(path := csv(tmp_path, *cells))
    assert logs.load().reward.tolist() == logs.load().features["x"].tolist() == [19.9, -5, 0]
    assert read_rows(path, logs.options, logs.spec).columns["x"].tolist() == [19.9, -5, 0]


def test_a_mark_that_not_all_cells_share_is_no_unit(tmp_path):
    for cells in (["950", "1.2k"], ["12 kr", "5 EUR"], ["10 CR", "10 DR"], ["412 €", "66 k€"]):
        with pytest.raises(LogError, match=r"is not a number.*the same one"):
            bt.read(csv(tmp_path, *cells), features="none")
    assert warned(bt.read(csv(tmp_path, "$5", "€5")), "mixes $ and €")
    plain = bt.read(table(x=[1.5, 2]))
    with pytest.raises(LogError, match=r"'1\.2k' is not a number"):
        read_rows({"x": ["1.2k"]}, plain.options, plain.spec)


@pytest.mark.parametrize(
    "names", ["v1,v2", "4G,5G", "Arm 1,Arm 2", "18+,65+", "A-,B-", "iOS 16.1,iOS 17.2"]
)
def test_names_with_digits_stay_categories(tmp_path, names):
    text = "x,action,reward\n" + "".join(f"{name},a,1\n" for name in names.split(","))
    assert kinds(bt.read(write(tmp_path, text))) == {"x": "category"}


BODY = "a,1,1\nb,5,2\na,2,3\nb,7,4\n"


@pytest.mark.parametrize(
    "text",
    [
        BODY + "Summe,,10\n",
        BODY + "合計,15,10\n",
        "Итого,,10\n" + BODY,
        "a,1,1\nb,5,2\nSous-total,,3\na,2,3\nb,7,4\nSous-total,,7\nTotal général,,10\n",
        "a,1,1\nb,5,2\nNord Ergebnis,6,3\na,2,3\nb,7,4\nSüd Ergebnis,9,7\nGesamt,15,10\n",
        BODY + "Suma,,10\nPromedio,,2.5\n",
        BODY + "Gesamt,3.75,10\n",
        BODY + "a Ergebnis,,4\nb Ergebnis,,6\n",
        BODY + "Total,,99\n",
        BODY + 'Totaal,,"10,00"\n',
    ],
)
def test_totals(tmp_path, text):
    logs = bt.read(path := write(tmp_path, "action,x,reward\n" + text))
    assert logs.load().reward.tolist() == [1, 2, 3, 4] and warned(logs, "totals")
    assert bt.read(path, read_option={"keep_totals": True}).rows > 4


def test_a_decision_that_happens_to_add_up_stays(tmp_path):
    assert rewards(write(tmp_path, "action,x,reward\na,1,1\nb,5,0\na,2,0\nb,,1\n")) == [1, 0, 0, 1]
    assert rewards(write(tmp_path, "action,reward\na,1\nb,2\na,3\nb,6\n")) == [1, 2, 3, 6]


def test_number_dates():
    days = table(episode=[1, 1], time=[20260331, 20260401])
    assert warned(bt.read(days), "date_format=%Y%m%d")
    with pytest.raises(LogError, match="date_format=%Y%m%d"):
        bt.read(days, idle="14")
    assert bt.read(days, idle="14d", read_option={"date_format": "%Y%m%d"}).episodes == 1
    serials = days | {"time": [46112, 46113.25]}
    assert warned(bt.read(serials), "date_format=excel")
    times = bt.read(serials, read_option={"date_format": "excel"}).load().time
    assert times.tolist() == [datetime(2026, 3, 31), datetime(2026, 4, 1, 6)]
    with pytest.raises(LogError, match=r"mixes times in s .* and in ms"):
        bt.read(days | {"time": [1774915200, 1774915260000]})
    assert bt.read(days | {"time": [1774915200, 1774915260]}).warnings == []
    assert warned(bt.read(days | {"time": [31032026, 1042026]}), "date_format=%d%m%Y")
    assert warned(bt.read(days | {"time": ["31/03/2569", "01/04/2569"]}), "year 2569")


@pytest.mark.parametrize(
    "spelling", ["2026-10-25 02:30:00", "25.10.2026 02:30", "2026年10月25日 02:30"]
)
def test_a_time_that_comes_twice_is_the_first(spelling):
    logs = bt.read(table(time=[spelling]), read_option={"timezone": "Europe/Berlin"})
    assert logs.load().time.tolist() == [datetime(2026, 10, 25, 0, 30)]


def test_no_zoneinfo(tmp_path):
    """To Arrow, a zone that its database lacks is the same as having no database."""
    times = pa.array([0], pa.timestamp("s", "Nowhere/Known"))
    for name in ("out.csv", "out.jsonl"):
        bt.logs.write_table(pa.table(table(time=times)), tmp_path / name)
        assert bt.read(tmp_path / name).load().time.tolist() == [datetime(1970, 1, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "x action reward\n1.5 a 1\n2 b 3\n",
        '  x  action  reward\n1.5  "a"     1\n  2  b       3\n',
        "x,action,reward\n-,------,------\n1.5,a,1\n2,b,3\n\n(2 rows affected)\n\nCompletion time: 9\n",
        '"x" "action" "reward"\n"1" 1.5 "a" 1\n"2" 2 "b" 3\n',
        "+---+\n| x | action | reward |\n+---+\n| 1.5 | a | 1 |\n| 2 | b | 3 |\n+---+\n2 rows in set\n",
        "x;action;reward\n1,5;a;1\n2;b;3\n(2 Zeilen)\n",
    ],
)
def test_small_refusals_of_text(tmp_path, text):
    assert by_identity(bt.read(write(tmp_path, text))) == by_identity(
        bt.read({"x": [1.5, 2], "action": ["a", "b"], "reward": [1, 3]})
    )


def test_small_refusals_of_names_and_cells(tmp_path):
    path = write(tmp_path, "Preis, netto;y;action;reward\n1,5;1;a;1\n2,5;2;b;1\n")
    assert list(kinds(bt.read(path, features="Preis, netto,y"))) == ["Preis, netto", "y"]
    sparse = pd.DataFrame(table(x=pd.arrays.SparseArray([0.0, 2.0], fill_value=0.0)))
    assert bt.read(sparse).load().features["x"].tolist() == [0, 2]
    for cells, action in ((["{1,2}", "{2}"], [1, 2]), (['{a,"b c"}', "{'b c'}"], ["a", "b c"])):
        pd.DataFrame(table(allowed=cells, action=action)).to_csv(path, index=False)
        assert bt.read(path).load().allowed.tolist() == [[True, True], [False, True]]


def test_small_refusals_of_workbooks(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Column", "Meaning"], ["action", "What was sent"], ["Version", 2]):
        book.active.append(row)
    sheet = book.create_sheet("Data")
    for row in (
        ["episode", "city", "action", "reward"],
        ["u", "Oslo", "a", 1],
        [None, None, "b", 2],
    ):
        sheet.append(row)
    sheet.merge_cells("A2:A3")
    sheet.merge_cells("B2:B3")
    book.save(tmp_path / "log.xlsx")
    assert bt.read(tmp_path / "log.xlsx").to_arrow()["city"].to_pylist() == ["Oslo", "Oslo"]


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_spark_csv(tmp_path, delimiter):
    rows = ["item,action,reward", *["plain,a,1"] * 200, *[r'"TV 55\"",a,1', r"C:\dir,b,2"] * 50]
    logs = bt.read(write(tmp_path, "\n".join(rows).replace(",", delimiter)))
    assert logs.rows == 300
    assert logs.spec.features[0].categories == ("C:\\dir", 'TV 55"', "plain")


def test_a_backslash_before_a_closing_quote_is_text(tmp_path):
    logs = bt.read(write(tmp_path, 'item,action,reward\n"C:\\",a,1\n"say ""hi""",b,1\n'))
    assert logs.spec.features[0].categories == ("C:\\", 'say "hi"')


def test_spark_vectors(tmp_path):
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [5.0]}
    vectors = [
        sparse,
        {"type": 1, "values": [1.0, 2.0, 3.0]},
        sparse | {"indices": [], "values": []},
    ]
    frame = pd.DataFrame(table(v=vectors))
    pq.write_table(pa.table(table(v=vectors)), tmp_path / "log.parquet")
    frame.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    frame.assign(v=["(3,[2],[5.0])", "[1.0,2.0,3.0]", "(3,[],[])"]).to_csv(
        tmp_path / "log.csv", index=False
    )
    for source in (frame, *tmp_path.iterdir()):
        assert bt.read(source).load().features["v"].tolist() == [[0, 0, 5], [1, 2, 3], [0, 0, 0]]
    with pytest.raises(LogError, match="indices that do not fit"):
        bt.read(table(v=[sparse | {"indices": [3]}]))


def test_transition_rows():
    rows = {
        "obs": [0, 0, 1],
        "action": ["now", "wait", "now"],
        "reward": [1, 0, 8],
        "next_obs": [0, 1, 0],
        "discount": [0, 1, 0],
    }
    renamed = {name.replace("obs", "state"): values for name, values in rows.items()}
    for source in (rows, renamed):
        assert targets(bt.read(source), value=8, gamma=0.5) == [1, 4, 8]
    del rows["discount"]
    assert warned(bt.read(rows), "--ends truncated")
    assert targets(bt.read(rows, ends="truncated"), value=8, gamma=0.5) == [5, 4, 12]
    assert kinds(bt.read(table(x=[1, 2], discount=[0, 0.2]))) == {
        "x": "number",
        "discount": "number",
    }


RLDS = {
    "observation": [10, 11, 12, 20, 21],
    "action": [0, 1, 9, 1, 9],
    "reward": [1, 2, 0, 3, 0],
    "discount": [1, 1, 0, 1, 1],
    "is_first": [True, False, False, True, False],
    "is_last": [False, False, True, False, True],
    "is_terminal": [False, False, True, False, False],
}


def test_rlds_step_flags():
    flat = pa.table(RLDS).to_pylist()
    for source in (RLDS, [{"steps": flat[:3]}, {"steps": flat[3:]}]):
        logs = bt.read(source)
        assert steps(logs, "observation") == [(10, 11), (11, None), (20, 21)]
        assert (taken(logs), ends(logs)) == ([0, 1, 1], ["terminated", "truncated"])
        assert (kinds(logs), logs.warnings) == ({"observation": "number"}, [])
    paid = RLDS | {"reward": [0, 0, 1, 0, 1]}
    assert warned(bt.read(paid), "--truncated is_last")
    assert bt.read(paid, truncated="is_last").load().returns().tolist() == [1, 1]


EPISODES = {
    "age": [30, 40],
    "x": [[1, 2, 3, 4], [5, 6, 7]],
    "actions": [["a", "b", "b"], ["b", "a"]],
    "rewards": [[0, 1, 1], [2, 3]],
    "terminated": [True, False],
}


def test_a_row_for_each_episode(tmp_path):
    pd.DataFrame(EPISODES).to_csv(tmp_path / "log.csv", index=False)
    keyed = EPISODES | {"episode": ["u", "v"], "time": ["2026-01-01"] * 2}
    for source in (EPISODES, tmp_path / "log.csv", keyed):
        logs = bt.read(source)
        assert steps(logs) == [(1, 2), (2, 3), (3, None), (5, 6), (6, 7)]
        assert (taken(logs), ends(logs)) == (list("abbba"), ["terminated", "open"])
        assert logs.load().features["age"].tolist() == [30, 30, 30, 40, 40]
        assert logs.warnings == []
    with pytest.raises(LogError, match="'actions', row 2: it lists 1 values"):
        bt.read(EPISODES | {"actions": [["a", "b", "b"], ["b"]]})
    arrays = {"obs": np.zeros((2, 5, 3)), "action": np.ones((2, 5), int), "reward": np.ones((2, 5))}
    assert bt.read(arrays).load().lengths.tolist() == [5, 5]
    assert bt.read(arrays).spec.features[0].shape == (3,)


def test_lists_of_objects(tmp_path):
    offers = [[{"id": 1, "price": 2.5}, {"id": 2, "price": 4.0}]] * 2
    rows = table(offers=offers, cart=[[{"price": 1.0}], []], action=[1, 2])
    path = write(tmp_path, "\n".join(map(json.dumps, pa.table(rows).to_pylist())), "log.jsonl")
    logs = bt.read(path, allowed="offers.id")
    assert logs.load().features["offers.price"].tolist() == [[2.5, 4], [2.5, 4]]
    assert warned(logs, "'cart.price' is not taken as a feature: its lists differ in length")


def test_item_ids():
    for actions in (range(1000, 1150), [0.05, 0.1, 0.15] * 10):
        log = table(action=list(actions))
        assert warned(bt.read(log), "--action-kind discrete")
        assert bt.read(log, action_kind="continuous").warnings == []
    assert bt.read(table(action=np.linspace(0, 1, 50))).warnings == []


@pytest.mark.parametrize("actions", [["a", "b", "stop"], [1, 2, 7]])
def test_closing_label(tmp_path, actions):
    logs = bt.read(table(obs=[1, 2, 3], action=actions, step_type=[0, 1, 2]))
    logs.write(tmp_path / "store")
    for found in (logs, bt.read(tmp_path / "store")):
        assert found.windows(2)["action"].tolist() == [actions]
        assert found.spec.actions.size == 2


def test_cells_that_stand_for_missing_count_in_every_source(tmp_path):
    frame = pd.DataFrame(table(x=[-999, 2], y=["?!", "b"]))
    frame.to_csv(tmp_path / "log.csv", index=False)
    for source in (frame, tmp_path / "log.csv"):
        found = bt.read(source, read_option={"missing": [-999, "?!"]}).to_arrow()
        assert (found["x"].to_pylist(), found["y"].to_pylist()) == ([None, 2], [None, "b"])


def test_an_accent_on_the_last_line_decides_the_encoding(tmp_path):
    text = "city,action,reward\n" + "Rome,a,1\n" * 150_000 + "Köln,a,1\n"
    for encoding in ("cp1252", "utf-8", "utf-16-le"):
        assert (
            bt.read(write(tmp_path, text, encoding=encoding)).spec.features[0].categories[0]
            == "Köln"
        )
    path = write(tmp_path, "city,action,reward\n東京、大阪,a,1\n", encoding="shift_jis")
    with pytest.raises(LogError, match="encoding=NAME"):
        bt.read(path)
    assert bt.read(path, read_option={"encoding": "shift_jis"}).spec.features[0].categories == (
        "東京、大阪",
    )


def test_long_cell(tmp_path):
    long = "x" * 3_000_000
    logs = bt.read(write(tmp_path, "note,action,reward\n" + "b,a,1\n" * 200 + f'"{long}",a,1\n'))
    assert logs.spec.features[0].categories == ("b", long)
    texts = [f"user {number}" * (number % 7) for number in range(100)]
    assert hash_text(texts).tolist() == [hash_text([text])[0] for text in texts]


def test_wide_table():
    columns = {f"Group {number}.x": [number, 1] for number in range(1000)}
    logs = bt.read(table(**columns), ignore="group_7")
    assert list(kinds(logs)) == [name for name in columns if name != "Group 7.x"]


def test_several_logs_are_read_as_one():
    both = bt.read([bt.read(table(x=[1, 2])), bt.read(table(x=[3], action=[5]))])
    assert taken(both) == [0, 1, 5] and both.load().source.tolist() == [0, 0, 1]


def test_float_pixels_are_not_silently_a_vector():
    assert warned(bt.read(table(x=np.zeros((2, 16, 16)))), "uint8")


def test_read_shows_every_option_as_a_keyword():
    assert inspect.signature(bt.read).parameters.keys() >= ReadOptions.model_fields.keys()


def test_a_row_of_units_is_passed_over(tmp_path):
    logs = bt.read(write(tmp_path, "action,x,reward\n,years,EUR\n" + BODY))
    assert logs.load().reward.tolist() == [1, 2, 3, 4] and warned(logs, "row of units")


def test_json_as_people_type_it(tmp_path):
    text = '[{"action": "e\u0301,]", "reward": 1,},\n {"action": "\u00e9,]", "reward": 2},\n]'
    assert taken(bt.read(write(tmp_path, text, "log.json"))) == ["\u00e9,]"] * 2


def test_labels_that_differ_only_in_case_are_told():
    assert warned(bt.read(table(action=["mail", "MAIL"])), "both 'MAIL' and 'mail'")


def test_a_row_of_means_is_left_out(tmp_path):
    logs = bt.read(write(tmp_path, "action,x,reward\n" + 2 * BODY + "Mittelwert,,2.5\n"))
    assert logs.rows == 8 and warned(logs, "totals")


@pytest.mark.parametrize(
    "spelling",
    [
        "13.03.26 18:57",
        "13/03/2026 06:57:00 p. m.",
        "13-MAR-26 06.57.00.000 PM",
        "13MAR2026:18:57:00",
    ],
)
def test_times_as_other_programs_print_them(spelling):
    assert bt.read(table(time=[spelling])).load().time.tolist() == [datetime(2026, 3, 13, 18, 57)]


def test_dates_that_excel_half_swapped_are_told(tmp_path):
    pd.DataFrame(table(time=[datetime(2026, 1, 3), "13/03/2026"])).to_excel(tmp_path / "log.xlsx")
    assert warned(bt.read(tmp_path / "log.xlsx"), "swapped day and month")
