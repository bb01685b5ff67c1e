"""Queries on SQLite, DuckDB and a real PostgreSQL server."""

import sqlite3
import sys
import traceback
from contextlib import closing
from datetime import UTC, datetime

import duckdb
import pyarrow as pa
import pytest

from backtrail.interop.databases import Query
from backtrail.interop.databases.sql import placeholders_in
from backtrail.logs import read
from backtrail.spec import BacktrailError, LogError, OptionError
from tests.postgres import PASSWORD

TABLE = """
CREATE TABLE offers (customer TEXT, sent_at TIMESTAMP, age INTEGER, offer TEXT, spend NUMERIC(8, 2));
INSERT INTO offers VALUES
    ('b', '2026-03-02 00:00:00', 41, 'mail', 4),
    ('a', '2026-03-01 23:30:00', 30, 'none', 2.25),
    ('a', '2026-03-01 00:00:00', NULL, 'mail', 1)
"""
ALL = "SELECT * FROM offers; -- Every row."
ROLES = {"episode": "customer", "time": "sent_at", "action": "offer", "reward": "spend"}
NUMBERED = "SELECT n % 2 AS action, 1 AS reward, md5(n::text) AS note FROM generate_series(1, {}) n"


def execute(url, *statements):
    driver = pytest.importorskip("adbc_driver_postgresql.dbapi")
    with driver.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)
        return cursor.fetchall()


def selected(query, **settings):
    return pa.concat_tables(query.batches(**settings), promote_options="permissive").to_pydict()


@pytest.fixture(scope="module")
def server(postgres):
    execute(postgres, "DROP TABLE IF EXISTS offers", *TABLE.split(";"))
    return postgres


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("databases")
    with closing(sqlite3.connect(folder / "shop.sqlite")) as connection:
        connection.executescript(TABLE)
    with duckdb.connect(folder / "shop.duckdb") as connection:
        connection.execute(TABLE)
    return folder


@pytest.fixture(params=["sqlite", "duckdb", pytest.param("postgresql", marks=pytest.mark.slow)])
def url(request, files):
    if request.param == "postgresql":
        return request.getfixturevalue("server")
    return f"{request.param}:///{files}/shop.{request.param}"


def test_a_query_is_a_source(url):
    episodes = read(url, query=ALL, **ROLES).load()
    returns = dict(zip(episodes.key, episodes.returns(), strict=True))
    assert returns == {"a": 3.25, "b": 4}
    assert [(feature.name, feature.kind) for feature in episodes.spec.features] == [
        ("age", "number")
    ]


@pytest.mark.parametrize(
    ("timezone", "start", "end", "spent"),
    [
        ("UTC", (3, 1), (3, 2), [1, 2.25]),
        ("UTC", (3, 1, 23, 30), (3, 3), [2.25, 4]),
        ("Asia/Tokyo", (3, 1), (3, 2), [2.25, 4]),
    ],
)
def test_a_period_is_bound(url, timezone, start, end, spent):
    sql = "SELECT spend FROM offers WHERE sent_at < :end AND sent_at >= :start AND offer <> ':end'"
    period = {"start": datetime(2026, *start, tzinfo=UTC), "end": datetime(2026, *end, tzinfo=UTC)}
    assert sorted(selected(Query(url, sql, period), timezone=timezone)["spend"]) == spent


def test_placeholders_are_not_found_in_text_casts_or_comments():
    sql = """SELECT ':a', "b:c", x::date, y[i:j], $$ :d $$, E'\\' :e' /* :f */ -- it's :g
        WHERE t >= :start::date AND t<:end"""
    assert placeholders_in(sql) == ["start", "end"]


def test_bad_sql_is_named_and_nothing_is_written(url, cli, tmp_path):
    done = cli("convert", url, "--query=SELECT spent FROM offers", "--out", tmp_path / "store")
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert "the query failed" in done.err
    assert "spent" in done.err
    assert PASSWORD not in done.err


def test_a_query_cannot_change_the_database(url):
    with pytest.raises(LogError, match=r"read.?only"):
        read(url, query="DELETE FROM offers RETURNING *")
    assert read(url, query=ALL, **ROLES).rows == 3


def test_a_database_needs_a_query_and_a_query_a_database(url, tmp_path):
    with pytest.raises(OptionError, match=r"is a database.*--query"):
        read(url)
    (tmp_path / "log.csv").write_text("action,reward\n1,1\n")
    with pytest.raises(OptionError, match=r"log\.csv is neither"):
        read(tmp_path / "log.csv", query=ALL)


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_the_ways_to_name_a_file(files, kind, monkeypatch):
    monkeypatch.chdir(files)
    name = f"shop.{kind}"
    for source in (name, files / name, f"{kind}:///{name}", f"{kind}://{files}/{name}"):
        assert read(source, query=ALL, **ROLES).rows == 3
    with pytest.raises(OptionError, match=r"is a database.*--query"):
        read(name)
    with pytest.raises(LogError, match="no such file"):
        read(f"{kind}:///absent.db", query=ALL)
    assert not (files / "absent.db").exists()


def test_a_database_is_not_overwritten_by_its_own_rows(files, cli):
    path = files / "shop.sqlite"
    for source in (path, f"sqlite:///{path}"):
        done = cli("convert", source, "--query", ALL, "--to=parquet", "--out", path, "--overwrite")
        assert "holds logs that are being read" in done.err


def test_each_command_runs_its_query_once(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    connections, connect = [], sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *a, **k: connections.append(1) or connect(*a, **k)
    )
    sql = """WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < 400)
        SELECT n % 7 AS age, n % 2 AS action, n % 3 AS reward, 0.5 AS propensity FROM counted"""
    source = ["sqlite://", "--query", sql]
    for command in (
        ["inspect", *source],
        ["convert", *source, "--out=rows.csv"],
        ["train", *source, "--algorithm=constant", "--out=p"],
        ["train", *source, "--algorithm=linear", "--out=q"],
        ["evaluate", "p", *source, "--against=q"],
        ["act", "p", *source, "--out=acted.csv"],
    ):
        connections.clear()
        done = cli(*command)
        assert (done.status, len(connections)) == (0, 1), done.err


def test_an_sqlite_column_may_change_its_type_far_down():
    sql = """WITH RECURSIVE counted(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted WHERE n < 3000)
        SELECT n % 2 AS action, iif(n < 3000, 1, 0.5) AS reward, iif(n > 2000, 'x', NULL) AS plan
        FROM counted"""
    episodes = read("sqlite://", query=sql).load()
    assert (episodes.reward.sum(), episodes.spec.features[0].categories) == (2999.5, ("x",))


def test_another_warehouse_is_read_through_its_adbc_driver(files, tmp_path, monkeypatch):
    """SQLite's driver stands in, installed as `dbc` installs one: by a manifest."""
    driver = pytest.importorskip("adbc_driver_sqlite")._driver_path()
    with pytest.raises(LogError, match=r"^warehouse://shop: no ADBC driver for warehouse://"):
        read("warehouse://shop", query=ALL)
    (tmp_path / "warehouse.toml").write_text(f'[Driver]\nshared = "{driver}"\n')
    monkeypatch.setenv("ADBC_DRIVER_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    # This driver takes any URL for the path of a file.
    (tmp_path / "warehouse:").mkdir()
    (tmp_path / "warehouse:/shop").write_bytes((files / "shop.sqlite").read_bytes())
    assert read("warehouse://shop", query=ALL, **ROLES).load().reward.sum() == 7.25


def test_without_the_extra_the_way_out_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "adbc_driver_postgresql.dbapi", None)
    with pytest.raises(OptionError, match=r"pip install '.\[databases\]'"):
        read("postgresql://127.0.0.1/shop", query=ALL)


@pytest.mark.slow
class TestPostgreSQL:
    def test_its_types(self, server):
        execute(server, "CREATE TYPE tier AS ENUM ('gold', 'plain')")
        sql = """SELECT 1 AS action, 1.250 AS reward, 'gold'::tier AS tier, ARRAY[0.5, 2] AS scores,
            '{"depth": 3}'::jsonb AS context, 123456789012345678901234::numeric AS episode"""
        episodes = read(server, query=sql).load()
        assert (episodes.reward.tolist(), episodes.key.tolist()) == (
            [1.25],
            ["123456789012345678901234"],
        )
        features = {name: values.tolist() for name, values in episodes.features.items()}
        assert features == {"tier": [0], "scores": [[0.5, 2]], "context.depth": [3]}
        for cell in ("'1.25'::money", "'10.0.0.1'::inet", "interval '1 day'"):
            with pytest.raises(
                LogError, match=r"column 'x' has the type .* make it text or a number"
            ):
                read(server, query=f"SELECT {cell} AS x")

    def test_rows_stream_with_a_period_bound_too(self, server):
        sql = NUMBERED.format(200_000) + " WHERE now() > :start"
        query = Query(server, sql, {"start": datetime(2000, 1, 1, tzinfo=UTC)})
        sizes = [batch.num_rows for batch in query.batches()]
        assert sum(sizes) == 200_000
        assert max(sizes) < 100_000

    def test_a_query_runs_once_though_its_rows_spill(self, server, cli, tmp_path):
        execute(server, "CREATE TABLE counted AS " + NUMBERED.format(50_000))
        sql = "SELECT action, reward, random() AS x FROM counted"
        scans = "SELECT seq_scan FROM pg_stat_user_tables WHERE relname = 'counted'"
        done = cli(
            "convert", server, "--query", sql, "--memory=1MB", "--out", tmp_path / "s", "--json"
        )
        assert done.json["rows"] == 50_000
        counts = (execute(server, scans)[0][0] for _ in range(500))  # They lag a little.
        assert next(filter(None, counts)) == 1

    def test_a_connection_lost_halfway(self, server, cli, tmp_path):
        sql = NUMBERED.format(300_000)
        sql += (
            " WHERE CASE WHEN n = 250000 THEN pg_terminate_backend(pg_backend_pid()) ELSE true END"
        )
        done = cli("convert", server, "--query", sql, "--ignore=note", "--out", tmp_path / "store")
        assert (done.status, list(tmp_path.iterdir())) == (2, [])
        assert "the query failed after" in done.err

    @pytest.mark.parametrize("wrong", ["hunter2", "hun@ter2/zz", "hun%zzter2", "hun?x=ter2#"])
    def test_a_refused_login_shows_no_password(self, server, wrong):
        with pytest.raises(
            BacktrailError, match=r"cannot connect.*authentication failed"
        ) as refusal:
            read(server.replace(PASSWORD, wrong), query=ALL)
        told = "".join(traceback.format_exception(refusal.value))
        assert "hun" not in told
        assert "ter2" not in told

    def test_the_password_may_come_from_the_environment(self, server, monkeypatch):
        with pytest.raises(OptionError, match="needs the environment variable SHOP_PASSWORD"):
            read(server.replace(PASSWORD, "${SHOP_PASSWORD}"), query=ALL)
        for name, login in (("SHOP_PASSWORD", ":${SHOP_PASSWORD}"), ("PGPASSWORD", "")):
            monkeypatch.setenv(name, PASSWORD)
            assert read(server.replace(f":{PASSWORD}", login), query=ALL, **ROLES).rows == 3

    def test_no_command_keeps_or_shows_the_password(self, server, cli, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        sql = "SELECT n % 7 AS age, n % 2 AS offer, n % 3 AS spend FROM generate_series(1, 400) n"
        source = [f"{server}?password={PASSWORD}", "--query", sql]
        roles = ["--action=offer", "--reward=spend"]
        for command in (
            ["inspect", *source, *roles, "--report=logs.html"],
            ["convert", *source, *roles, "--out=store"],
            ["train", *source, *roles, "--algorithm=linear", "--out=p"],
            ["evaluate", "p", *source, "--report=verdict.html", "--json"],
            ["act", "p", *source, "--out=acted.csv"],
        ):
            done = cli(*command)
            assert done.status == 0, done.err
            assert PASSWORD not in done.out + done.err
        assert len((tmp_path / "acted.csv").read_text().splitlines()) == 401
        for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
            assert PASSWORD.encode() not in file.read_bytes()
            assert b"generate_series" not in file.read_bytes() or file.suffix == ".html"
