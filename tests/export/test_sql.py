"""The exported query gives the action that `act` gives, in real databases."""

import sqlite3
from functools import cache

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import backtrail as bt
from backtrail.policy import Policy, Regression, as_policy
from backtrail.regression import AdditiveModel, Forest, Lookup
from backtrail.spec import DiscreteActions, PolicyError, ReadOptions
from tests.policy.examples import LABELS, PLACE, PLAN, X, fixed_policy, make_coding, priced

AGE, TOWN, ACTION = 'a"ge; DROP TABLE rows --', "select", "o'ffer ✉"
OFFERS = ("it's", 'a "b" \\', "'); DROP TABLE rows; -- %s :x ?")
TOWNS = ("O'Neill", "Zürich", "NULL", "a\\b", "x\ny")

pytestmark = pytest.mark.filterwarnings("ignore:.*unseen value")


def in_duckdb(query, table, request):
    with duckdb.connect() as database:
        database.register("given", table)
        database.execute('CREATE TABLE "rows" AS FROM given')
        return database.execute(query).fetchall()


def in_sqlite(query, table, request):
    database = sqlite3.connect(":memory:")
    names = ", ".join('"{}"'.format(name.replace('"', '""')) for name in table.column_names)
    database.execute(f'CREATE TABLE "rows" ({names})')
    cells = zip(*(column.to_pylist() for column in table.columns), strict=True)
    database.executemany(f'INSERT INTO "rows" VALUES ({",".join("?" * table.num_columns)})', cells)
    return database.execute(query).fetchall()


def in_postgres(query, table, request):
    dbapi = pytest.importorskip("adbc_driver_postgresql.dbapi")
    with (
        dbapi.connect(request.getfixturevalue("postgres")) as database,
        database.cursor() as cursor,
    ):
        cursor.adbc_ingest("rows", table, temporary=True)
        cursor.execute(query)
        return cursor.fetchall()


@pytest.fixture(params=[in_duckdb, in_sqlite, pytest.param(in_postgres, marks=pytest.mark.slow)])
def actions(request):
    """The query's last column."""

    def run(policy, table, **options):
        found = request.param(policy.export_sql(**options), table, request)
        assert {len(row) for row in found} == {table.num_columns + 1}
        return [row[-1] for row in found]

    return run


def people(rows, seed, towns=TOWNS):
    rng = np.random.default_rng(seed)

    def gapped(values):
        return pa.array(values, mask=rng.random(rows) < 0.1)

    age = rng.normal(40, 10, rows) * np.where(rng.random(rows) < 0.01, 1000, 1)
    return {
        AGE: gapped(np.where(rng.random(rows) < 0.03, np.nan, age)),
        "x0": pa.array(rng.integers(0, 6, rows)),
        "member": gapped(rng.random(rows) < 0.5),
        TOWN: gapped(rng.choice(towns, rows)),
        "zone": gapped(rng.integers(1, 4, rows).astype(float)),
    }


@cache
def trained(algorithm, dose=False):
    rng, log = np.random.default_rng(1), people(1200, 0)
    age, visits, member, zone = (
        np.nan_to_num(log[name].cast(pa.float64()).to_numpy(False), nan=3)
        for name in (AGE, "x0", "member", "zone")
    )
    town = np.isin(log[TOWN].fill_null("").to_numpy(False), (TOWNS[0], ""))
    lean = np.tanh((age - 40) / 10) + (visits - 2.5) / 2 + (member == 1) - 2 * town + (zone == 2)
    if dose:
        action = rng.uniform(-3, 3, 1200)
        reward = -((action - lean) ** 2)
    else:
        place = rng.integers(3, size=1200)
        action, reward = np.array(OFFERS)[place], np.choose(place, [0.2, lean, -lean])
    log |= {ACTION: action, "reward": reward + rng.normal(size=1200) / 3}
    logs = bt.read(log, action=[ACTION], categories="zone")
    return bt.train(logs, algorithm=algorithm)


NEW = pa.table(people(600, 2, (*TOWNS, "unseen", "", " Zürich ")))


@pytest.mark.parametrize("algorithm", ["constant", "linear", "trees", "rules", "auto"])
def test_sql_acts_as_act_does(actions, algorithm):
    policy = trained(algorithm)
    expected = policy.act(NEW)[ACTION].to_pylist()
    assert (len(set(expected)) == 1) == (algorithm == "constant")
    assert actions(policy, NEW) == expected


def test_a_dose_is_the_best_point_of_the_grid(actions):
    policy = trained("linear", dose=True)
    expected = policy.act(NEW)[ACTION].to_pylist()
    assert len(set(expected)) > 5
    assert np.array(actions(policy, NEW), float) == pytest.approx(expected, rel=1e-12)


def chain(columns, thresholds, values):
    """One tree whose splits each send the rows above the threshold to a leaf."""
    splits = len(columns)
    nodes = np.arange(2 * splits + 1)
    return Forest(
        roots=np.array([0]),
        column=np.append(columns, np.zeros(splits + 1, int)),
        threshold=np.append(thresholds, np.zeros(splits + 1)).astype(np.float32),
        left=np.where(nodes < splits - 1, nodes + 1, np.where(nodes < splits, nodes[-1], nodes)),
        right=np.where(nodes < splits, nodes + splits, nodes),
        value=np.vstack([np.zeros((splits, len(values[0]))), values]),
        loadings=np.eye(len(values[0])),
    )


def test_rules_are_written_in_the_tables_own_units(actions):
    # x is coded as (x - 0.5) / 2, and the look-up is 1 for "paid".
    tree = chain([0, 1], [1.0, 0.5], np.eye(3))
    paid = Lookup(0, np.array([0, 0, 0, 1], np.float32))
    model = AdditiveModel(np.zeros(3), np.zeros((2, 3)), (tree,), (paid,))
    policy = Policy.of(make_coding((X, PLAN)), Regression(model))
    table = pa.table(
        {
            "x": [2.5, 2.500001, None, np.nan, 1e9, -1e9, 0],
            "plan": ["paid", "paid", "paid", "new", None, "free", None],
        }
    )
    assert policy.act(table)["action"].to_pylist() == actions(policy, table) == list("babcacc")
    assert "> 2.5000001" in policy.export_sql()
    assert "IN ('paid')" in policy.export_sql()


def test_a_deep_tree_and_a_large_forest_stay_within_the_engines_limits(actions):
    rng = np.random.default_rng(0)
    deep = chain(np.zeros(1200, int), np.linspace(2, -2, 1200), rng.normal(size=(1201, 3)))
    stumps = Forest(
        roots=(first := 3 * np.arange(1500)),
        column=np.zeros(4500, int),
        threshold=rng.normal(size=4500).astype(np.float32),
        left=np.column_stack([first + 1, first + 1, first + 2]).ravel(),
        right=np.column_stack([first + 2, first + 1, first + 2]).ravel(),
        value=rng.normal(size=(4500, 1)),
        loadings=np.array([[0.05, 0, -0.05]]),
    )
    table = pa.table({"x": rng.normal(size=100)})
    for forests in ((deep,), (deep, stumps)):
        policy = Policy.of(
            make_coding(), Regression(AdditiveModel(np.zeros(3), np.zeros((1, 3)), forests))
        )
        assert actions(policy, table) == policy.act(table)["action"].to_pylist()


def test_prices_move_the_choice(actions):
    policy = priced(trained("trees"), (1.0, [0.0, -0.7, 0.4]))
    expected = policy.act(NEW)[ACTION].to_pylist()
    assert expected != trained("trees").act(NEW)[ACTION].to_pylist()
    assert actions(policy, NEW) == expected


def test_a_mixture_is_drawn_row_by_row(actions):
    line = AdditiveModel(np.zeros(3), np.array([[0.01, 0, 0]]))
    policy = Policy.of(make_coding(), Regression(line))
    policy = priced(policy, *zip((0.2, 0.3, 0.5), np.eye(3), strict=True))
    drawn = actions(policy, pa.table({"x": np.ones(6000)}))
    assert [drawn.count(label) / 6000 for label in "abc"] == pytest.approx(
        [0.2, 0.3, 0.5], abs=0.04
    )


def test_agents_and_allowed_actions(actions):
    coding = make_coding()
    subpolicies = {
        name: Policy.of(coding, Regression.constant(values, coding)).subpolicy_for()
        for name, values in (("up", [1, 2, 3]), ("default", [3, 2, 1]))
    }
    policy = Policy(subpolicies, {"it's": "up"}, ReadOptions(agent="who", allowed="open"))
    table = pa.table(
        {
            "x": [0] * 5,
            "who": ["it's", "it's", "it's", "other", "other"],
            "open": ["a, b", "a", None, "c|b", None],
        }
    )
    assert actions(policy, table) == policy.act(table)["action"].to_pylist() == list("bacba")
    assert actions(policy, table, mask=False) == list("cccaa")


@pytest.mark.parametrize("labels", [(3, -7), (True, False), (0.5, 1.5)])
def test_labels_keep_their_type(actions, labels):
    policy = as_policy(f"always:{labels[1]}", ReadOptions(actions=labels))
    assert [float(label) for label in actions(policy, pa.table({"x": [0]}))] == [labels[1]]


def test_what_sql_cannot_express_points_to_explain(cli, tmp_path):
    vector = Regression(AdditiveModel(np.zeros(3), np.eye(3)))
    for policy in (fixed_policy([0, 1, 0]), Policy.of(make_coding((PLACE,)), vector)):
        policy.save(tmp_path / "policy")
        outcome = cli("export", tmp_path / "policy", "--sql", tmp_path / "policy.sql")
        assert outcome.status == 2
        assert "explain POLICY LOGS --out" in outcome.err
        assert not (tmp_path / "policy.sql").exists()
    numbered = make_coding(actions=DiscreteActions(labels=(0, 1)))
    with pytest.raises(PolicyError, match="--no-mask"):
        Policy.of(numbered, Regression.constant([0, 1], numbered)).export_sql(mask=True)


def test_the_command_writes_the_query_and_spares_other_files(cli, tmp_path):
    policy = Policy.of(make_coding(), Regression.constant([0, 1, 0], make_coding(actions=LABELS)))
    policy.with_rule(explore=0.1).save(tmp_path / "policy")
    outcome = cli("export", tmp_path / "policy", "--sql", tmp_path / "policy.sql")
    assert "neither samples nor explores" in outcome.err
    assert (
        (tmp_path / "policy.sql")
        .read_text()
        .endswith('SELECT "rows".*,\n\'b\' AS "action"\nFROM "rows"\n')
    )
    (tmp_path / "notes.txt").write_text("mine")
    assert cli("export", tmp_path / "policy", "--sql", tmp_path / "notes.txt").status == 2
    assert cli("export", tmp_path / "policy").status == 2
