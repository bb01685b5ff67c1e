"""Tables that describe the actions, and logs that allow a few of very many."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import backtrail as bt
from backtrail.episodes import AllowedSets
from backtrail.logs import raw_rows, read_action_table, read_for
from backtrail.logs.formats.decision_log import read_decisions
from backtrail.logs.formats.decision_tables import Description, Names, OfferRecorder
from backtrail.logs.ingest.action_table import columns_of
from backtrail.serving.decision_log import DecisionLog
from backtrail.spec import BacktrailWarning, LogError, OptionError, ReadOptions
from backtrail.tables.details import with_action_table
from tests.logs.tables.helpers import taken, warned, write

pytestmark = pytest.mark.filterwarnings("ignore::backtrail.spec.BacktrailWarning")

ITEMS = {"item": [7, 8, 9], "price": [1.5, 2.0, 3.0], "brand": ["b", "a", "b"]}
LOG = {"item": [8, 7, 8], "age": [30, 40, 50], "reward": [1.0, 0.0, 0.0]}


def read(log=LOG, items=ITEMS, **options):
    return bt.read(log, action="item", action_table=items, **options)


def described(table):
    return columns_of(table).to_pydict()


def allowed(logs):
    labels = logs.spec.actions.labels
    return [[labels[place] for place in np.flatnonzero(row)] for row in logs.load().allowed[:]]


def test_the_table_has_a_row_for_each_label_logged_or_not(tmp_path):
    path = write(tmp_path, "Brand;ITEM;price\nb;9;3\nb;7.0;1,5\na;8;2\n", "items.csv", "utf-16")
    logs = read(items=path)
    assert logs.spec.actions.labels == (7, 8, 9)
    assert taken(logs) == [8, 7, 8]
    assert described(logs.action_table) == {
        "item": [7, 8, 9],
        "Brand": ["b", "a", "b"],
        "price": [1.5, 2.0, 3.0],
    }
    assert logs.options.action_table is None


def test_the_table_survives_splits_stores_and_joins(tmp_path):
    logs = read()
    logs.write(tmp_path / "store")
    stored = bt.read(tmp_path / "store", memory=1)
    for same in (logs.split(0.5)[0], stored, stored.split(1)[0], bt.read([logs, stored])):
        assert described(same.action_table) == ITEMS
        assert same.load().allowed is None


def test_many_whole_numbers_are_labels_where_a_table_describes_them():
    items = {"item": range(500), "price": np.arange(500.0)}
    assert read({"item": range(300), "reward": [0] * 300}, items).spec.actions.size == 500
    with pytest.raises(OptionError, match="one discrete column"):
        read(action_kind="continuous")


def test_uniform_chances_leave_out_the_actions_that_came_later():
    few = read(propensity="uniform")
    assert few.load().propensity.tolist() == [1 / 3] * 3
    many = read({name: values * 20 for name, values in LOG.items()}, propensity="uniform")
    assert many.load().propensity.tolist() == [1 / 2] * 60
    assert warned(many, "taken to mean 1 in 2")


def test_inspect_counts_the_rows_of_each_action(tmp_path, cli):
    bt.write_table(LOG | {"item": [8, 8, 5]}, tmp_path / "log.csv")
    bt.write_table(ITEMS, tmp_path / "items.csv")
    flags = ["--action", "item", "--action-table", tmp_path / "items.csv"]
    shown = cli("inspect", tmp_path / "log.csv", *flags).out
    assert "3 actions by item, 0 to 2 rows each (median 0), 2 never logged, 1 more" in shown
    assert "1.5 to 3, mean 2.167" in shown
    about = read().summary()["action_table"]
    assert (about["never_logged"], about["not_listed"]) == ([9], [])


def test_a_logged_action_that_the_table_lacks_is_named_and_not_listed():
    logs = read(LOG | {"item": ["8", "007", "7"]})
    assert warned(logs, "lacks: '007'")
    assert logs.action_table.current().labels == ("7", "8", "9")
    assert described(logs.action_table)["price"] == [None, 1.5, 2.0, 3.0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "item,price\n7,1\n8,2\n7.0,3\n",
            r"items.csv: column 'item', row 3: .* key of row 1\. Keep one",
        ),
        ("item,price\n7,1\n,2\n", "items.csv: column 'item', row 2: an empty cell is no action"),
        ("items,price\n7,1\n", "items.csv: no column 'item'.*Did you mean 'items'"),
        ("item,price\n007,1\n8,2\n", "has '7', and the action table has '007'.*leading zeros"),
        ("item,price\n1,1\n2,2\n", "none of the action table's actions.*7, 8.*1, 2"),
        ("item,price\n", "no actions in .*items.csv"),
    ],
)
def test_a_bad_key_is_named(tmp_path, text, message):
    with pytest.raises(LogError, match=message):
        read(items=write(tmp_path, text, "items.csv"))


def test_a_blank_key_in_a_frame_is_named():
    with pytest.raises(LogError, match="column 'item', row 2: ' ' is no action"):
        read(items=ITEMS | {"item": ["7", " ", "9"]})


def test_codes_that_are_one_number_stay_two_actions(tmp_path):
    for first, second in (("1.1", "1.10"), ("1E1", "10E0")):
        items = write(tmp_path, f"item,price\n{first},1\n{second},2\n", "items.csv")
        logs = read(write(tmp_path, f"item,reward\n{second},1\n{first},0\n"), items)
        assert taken(logs) == [second, first]


def test_titles_are_no_features_unless_asked_for():
    items = {"item": range(30), "title": [f"Size {i}" for i in range(30)], "size": [1, 2, 3] * 10}
    logs = read(items=items)
    assert list(logs.action_table.columns) == ["size"]
    [warning] = logs.warnings
    assert "'title' has 30 different values" in warning
    assert not read(items=items, ignore="title").warnings
    features = read(items=items, categories="title,size").action_table.features
    assert [len(feature.categories) for feature in features] == [30, 3]
    with pytest.raises(LogError, match="no column 'titel'"):
        read(items=items, ignore="titel")


def test_a_description_that_was_joined_to_the_log_is_a_warning():
    joined = LOG | {"price": [2.0, 1.5, 2.0]}
    assert warned(read(joined), "both have 'price'")
    assert described(read(joined, ignore="price").action_table) == ITEMS


def test_a_newer_table_keeps_the_positions_of_categories():
    rows = [{"item": 9, "Brand": "b", "price": 1, "new": 1}, {"item": 10, "Brand": "A"}]
    with pytest.warns(BacktrailWarning, match="has not learned from 'new'"):
        newer = read_action_table(rows, like=read().action_table)
    assert newer.features[1].categories == ("a", "b", "A")
    assert described(newer) == {"item": [9, 10], "price": [1, None], "brand": ["b", "A"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": None}, "no column 'price', which describes"),
        ({"price": ["1", "low", "3"]}, "column 'price', row 2: 'low' is not a number"),
        ({"price": [[1, 2]] * 3}, "'price' holds lists, but held numbers"),
        ({"brand": [1, 2, 3]}, "'brand' holds numbers, but held text"),
    ],
)
def test_a_changed_column_of_a_newer_table_is_named(change, message):
    newer = {name: values for name, values in (ITEMS | change).items() if values}
    with pytest.raises(LogError, match=message):
        read_action_table(newer, like=read().action_table)


def test_a_policys_table_stands_in_where_the_logs_have_none():
    logs, plain = read(), bt.read(LOG, action="item")
    for source in (LOG, plain):
        again = read_for(source, logs.options, logs.spec, known_actions=logs.action_table)
        assert described(again.action_table) == ITEMS


TOMORROW = {"item": [8, 9, 10], "price": [2.5, 3.0, 4.0], "brand": ["a", "b", "c"]}


def test_each_day_keeps_the_actions_and_descriptions_that_it_had(tmp_path):
    days = [(LOG, ITEMS), ({"item": [8], "age": [60], "reward": [1.0]}, TOMORROW)]
    for day, (log, items) in enumerate(days):
        read(log, items).write(tmp_path / f"stores/{day}")
        marked = with_action_table(pa.table(log), read_action_table(items, "item"))
        pq.write_table(marked, tmp_path / f"{day}.parquet")
    parts = str(tmp_path / "*.parquet")
    raw, _ = raw_rows(parts, ReadOptions(action="item"))
    for logs in (
        bt.read(tmp_path / "stores"),
        bt.read(parts, action="item"),
        bt.read(raw, action="item"),
        read(parts, TOMORROW, memory=1),
    ):
        table = logs.action_table
        assert taken(logs) == ["8@1", 7, "8@1", 8]
        assert allowed(logs) == [[7, 9, "8@1"]] * 3 + [[8, 9, 10]]
        assert table.ids == (7, 8, 9, 10, 8)
        assert table.columns["price"].tolist() == [1.5, 2.5, 3.0, 4.0, 2.0]
        assert described(table.current()) == TOMORROW
    # A policy knows the rows that it learned from, however their actions are now labelled.
    assert np.array_equal(logs.load().identity[:3], read().load().identity)


def test_served_decisions_keep_the_descriptions_that_they_chose_among(tmp_path):
    today, tomorrow = (read_action_table(items, "item") for items in (ITEMS, TOMORROW))
    own = read_action_table({"item": [9, 11], "price": [3, None], "brand": ["b", "d"]}, like=today)
    names = {name: name for name in Names.model_fields} | {"episode": ["id"], "action": ["item"]}
    about = Description(version="1", spec=read().spec, names=names, options={}, has_end_flags=False)
    log, recorder = DecisionLog(tmp_path, False, print), OfferRecorder()
    policy = log.register(about)
    with closing(sqlite3.connect(log.path, isolation_level=None)) as database:
        for table, content in [
            (None, {"action": 7}),
            (today, {"action": 8}),
            (today, {"action": 7, "allowed": ["7", "8"]}),
            (own, {"action": 11}),
            (tomorrow, {"action": 8}),
        ]:
            offer = table and recorder.record(database, table, served=table is not own)
            content |= {"features": {"age": 30}, "offer": offer}
            log.write(policy, [0.5], [json.dumps(content).encode()])
        for _ in range(2):
            database.execute(
                "INSERT INTO outcomes SELECT max(time), 'calls', 2, NULL FROM decisions"
            )
        assert database.execute("SELECT count(*) FROM actions").fetchone() == (6,)
    log.close()
    assert bt.read(tmp_path).load().outcomes["calls"].tolist() == [0, 0, 0, 0, 4]
    rows, roles = read_decisions(tmp_path)
    for logs in (bt.read(tmp_path), bt.read(rows, action=roles["action"], time="time")):
        assert taken(logs) == [7, "8@1", 7, 11, 8]
        assert allowed(logs) == [[7, 8, 9], [7, 9, "8@1"], [7, "8@1"], [9, 11], [8, 9, 10]]
        assert described(logs.action_table.current()) == {
            "item": [8, 9, 10, 11],
            "price": [2.5, 3.0, 4.0, None],
            "brand": ["a", "b", "c", "d"],
        }


def test_a_policys_table_describes_the_actions_that_a_newer_one_has_dropped():
    old = read()
    logs = read_for(
        LOG, old.options, old.spec, known_actions=old.action_table, action_table=TOMORROW
    )
    assert logs.action_table.listed.tolist() == [False, True, True, True]
    assert described(logs.action_table)["price"] == [1.5, 2.5, 3.0, 4.0]
    assert not logs.warnings


def test_the_table_of_a_store_can_be_replaced():
    logs = bt.read(read(), action_table=TOMORROW | {"size": [1, 2, 3]})
    assert taken(logs) == [8, 7, 8]
    assert logs.action_table.listed.tolist() == [False, True, True, True]
    assert described(logs.action_table)["price"] == [1.5, 2.5, 3.0, 4.0]


@pytest.mark.parametrize("memory", [None, "20kB"])
def test_sets_among_many_labels_stay_sparse_through_a_store(tmp_path, memory):
    own = [[row, 999, row + 100] for row in range(40)]
    lists = own + [list(range(500, 900))] * 40 + [None]
    log = {"user": np.arange(81) // 3, "item": [x[0] if x else 5 for x in lists], "allowed": lists}
    log |= {"x": range(81), "next_x": range(1, 82), "next_allowed": [[1, 2]] * 81}
    items = {"item": range(1000), "price": np.arange(1000.0)}
    logs = read(
        log | {"reward": [0] * 81}, items, episode="user", propensity="uniform", memory=memory
    )
    logs.write(tmp_path / "store")
    for same in (logs, bt.read(tmp_path / "store"), bt.read(tmp_path / "store", minimise=True)):
        episodes = same.load()
        order = np.argsort(episodes.features["x"])
        assert isinstance(episodes.allowed, AllowedSets)
        assert len(episodes.allowed.places) == 40 * 3 + 400 + 1000
        found = allowed(same)
        assert [found[row] for row in order] == [sorted(x or range(1000)) for x in lists]
        assert episodes.propensity[order].tolist() == [1 / 3] * 40 + [1 / 400] * 40 + [1 / 1000]
        assert np.nonzero(episodes.after_allowed[:])[1].tolist() == [1, 2] * 27
    assert logs.to_arrow().sort_by("x")["allowed"][0].as_py() == [0, 100, 999]


def test_the_open_bandit_item_tables_read_as_they_are(data):
    table = read_action_table(data / "obd/random-item_context.csv", "item_id")
    assert table.labels == tuple(range(80))
    assert [feature.kind for feature in table.features] == ["number", *["category"] * 3]
