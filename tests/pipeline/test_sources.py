"""Projects over databases, Delta tables and cloud URLs, and logs that need the reading flags."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

import backtrail as bt
from backtrail.pipeline import Project
from backtrail.pipeline.config import load_config
from backtrail.pipeline.sources import recent_outcomes
from backtrail.spec import ReadOptions
from tests.pipeline.projects import START, bandit_day, column, configure, deliver, end_of
from tests.serving.conftest import running

QUERY = 'SELECT * FROM project_offers WHERE "at" >= :start AND "at" < :end'


@pytest.mark.slow
def test_a_project_retrains_from_postgresql_and_keeps_no_password(tmp_path, postgres, cli):
    from adbc_driver_postgresql.dbapi import connect

    def add(*tables):
        with connect(postgres, autocommit=True) as connection, connection.cursor() as cursor:
            cursor.adbc_ingest("project_offers", pa.concat_tables(tables), "create_append")

    add(bandit_day(1), bandit_day(2).slice(0, 30))
    project = configure(tmp_path / "shop", logs={"path": postgres, "query": QUERY})
    assert column(project.run(end_of(2)), "rows") == [40, 70]
    add(bandit_day(2).slice(30), bandit_day(3), bandit_day(4))
    assert column(project.run(end_of(4)), "rows") == [40, 70, 120, 120]
    assert bt.load(project.current).with_rule(explore=0).act({"x": 0.5})["offer"] == "push"

    assert cli("init", tmp_path / "new", postgres, "--query", QUERY, "--time", "at").status == 0
    config = load_config(tmp_path / "new")
    assert (config.read.query, config.schedule.start) == (QUERY, START)
    password = postgres.partition("@")[0].rpartition(":")[2].encode()
    written = [*project.path.glob("runs/**/*"), tmp_path / "new" / "backtrail.toml"]
    assert not [path for path in written if path.is_file() and password in path.read_bytes()]


def test_a_query_gets_each_period_and_must_ask_for_it(tmp_path, cli):
    project = configure(tmp_path, logs={"path": "shop.sqlite", "query": QUERY})
    with closing(sqlite3.connect(tmp_path / "shop.sqlite")) as database:
        rows = pa.concat_tables([bandit_day(1), bandit_day(3, 20)]).to_pandas()
        rows.astype({"at": str}).to_sql("project_offers", database, index=False)
    assert column(project.run(end_of(3)), "rows") == [40, 0, 60]
    configure(tmp_path, logs={"path": "shop.sqlite", "query": "SELECT * FROM project_offers"})
    assert "by :start and :end" in cli("run", tmp_path, "--until", end_of(4)).err


def test_a_delta_table_may_grow_lose_rows_and_be_compacted(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    project = configure(tmp_path, logs={"path": "table"})
    deltalake.write_deltalake(tmp_path / "table", bandit_day(1, x=np.arange(40.0)))
    project.run(end_of(1))
    deltalake.write_deltalake(tmp_path / "table", bandit_day(2, x=np.arange(40.0)), mode="append")
    table = deltalake.DeltaTable(tmp_path / "table")
    table.delete("x < 5")
    table.optimize.compact()
    assert column(project.run(end_of(2)), "rows") == [40, 70]


def test_cloud_options_a_rewards_url_keeps_its_query(monkeypatch):
    from pyarrow import fs

    bucket = fs._MockFileSystem(datetime.now(UTC) - timedelta(hours=1))
    bucket.create_dir("bucket/outcomes")
    bucket.open_output_stream("bucket/outcomes/1.csv").close()
    monkeypatch.setattr(bt.storage.Location, "_root", (bucket, "bucket/outcomes"))
    query = "?endpoint_override=127.0.0.1:9&region=us-east-1"
    options = ReadOptions(rewards=[f"s3://bucket/outcomes{query}"])
    since = datetime.now(UTC) - timedelta(days=1)
    assert recent_outcomes(options, since).rewards == (f"s3://bucket/outcomes/1.csv{query}",)


def test_init_keeps_the_settings_of_a_url_but_no_secret(tmp_path, cli):
    url = "s3://bucket/outcomes?region=us-east-1"
    cli("init", tmp_path, "--rewards", f"{url}&secret_key=hunter2")
    assert load_config(tmp_path).read.rewards == (url,)


@pytest.mark.parametrize(
    ("stated", "column_of_file"),
    [
        ({"propensity": "push=0.3,email=0.7"}, None),
        ({"propensity_of": "push"}, np.full(40, 0.3)),
    ],
)
def test_what_the_config_states_never_changes_a_policys_propensities(
    tmp_path, stated, column_of_file
):
    began, seen = datetime.now(UTC).replace(tzinfo=None, microsecond=0) - timedelta(hours=36), []
    configure(tmp_path, schedule={"start": began}, logs={**stated, "weight": "stands_for"})
    project = Project(tmp_path, transforms=[lambda episodes: seen.append(episodes) or episodes])
    weights = {"stands_for": np.full(40, 2)}
    deliver(tmp_path, "old", bandit_day(1, at=[began] * 40, propensity=column_of_file, **weights))
    project.run()

    rows = bandit_day(2, 200, at=[began + timedelta(days=1)] * 200).select(["at", "x"])
    acted = bt.load(project.current).act(rows, seed=0)
    acted = acted.append_column("reward", pa.repeat(0.0, 200))
    deliver(tmp_path, "acted", acted.append_column("stands_for", pa.repeat(1, 200)))
    with running(tmp_path, seed=0) as server:
        server.act(*[{"x": 0.5}] * 200)
    project.run(began + timedelta(days=2))

    episodes = seen[-1]
    offers = np.array(episodes.spec.actions.labels)[episodes.action]
    found = set(zip(episodes.weight, offers, episodes.propensity.round(6), strict=True))
    assert episodes.rows == 440
    assert found == {(2, "push", 0.3), (2, "email", 0.7), (1, "push", 0.95), (1, "email", 0.05)}
