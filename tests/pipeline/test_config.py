import tomllib
from datetime import UTC, datetime

import numpy as np
import pyarrow.csv
import pytest

from backtrail.demo import simulate
from backtrail.pipeline.config import load_config
from backtrail.pipeline.schedule import Schedule
from tests.pipeline.projects import bandit_day, configure, deliver


def test_init_guesses_roles_and_start_from_a_log(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyarrow.csv.write_csv(simulate(30), "decisions.csv")
    assert cli("init", "shop", "decisions.csv", "--ignore", "plan").err == ""
    written = tomllib.loads((tmp_path / "shop" / "backtrail.toml").read_text())
    assert written["logs"] == {
        "path": "../decisions.csv",
        "episode": "user",
        "time": "sent_at",
        "action": "offer",
        "reward": "spend",
        "propensity": "propensity",
        "terminated": "terminated",
        "ignore": ["plan"],
    }
    assert written["schedule"]["start"] == datetime(2026, 3, 2)
    assert len(cli("run", "shop", "--dry-run", "--until", "2026-03-05", "--json").json["plan"]) == 3
    again = cli("init", "shop")
    assert (again.status, "exists already" in again.err) == (2, True)


def test_init_without_logs_makes_a_project_with_nothing_due(tmp_path, cli):
    assert cli("init", tmp_path, "--action", 'the "offer"').status == 0
    assert load_config(tmp_path).read.action == ('the "offer"',)
    assert cli("run", tmp_path, "--json").json["runs"] == []
    assert "No runs yet" in cli("status", tmp_path).out
    for command in ("promote", "rollback"):
        assert cli(command, tmp_path).status == 2


@pytest.mark.parametrize("with_logs", [True, False])
def test_init_option(tmp_path, cli, with_logs):
    log = tmp_path / "day.csv"
    log.write_text("time,offer,reward\n04/03/2026,a,1\n05/03/2026,b,0\n")
    flags = ["--read-option", "day_first=true", "--action-cost", "a=0,b=0.5", "--actions", "a,b"]
    flags += ["--time-limit", 5, "--minimise"]
    assert cli("init", tmp_path / "shop", *[log] * with_logs, *flags).status == 0
    config = load_config(tmp_path / "shop")
    assert (config.read.read_option, config.read.actions) == ({"day_first": "true"}, ("a", "b"))
    assert (config.read.action_cost, config.read.minimise) == ({"a": 0, "b": 0.5}, True)
    assert config.schedule.start == datetime(2026, 3, 4) or not with_logs


def test_init_says_what_it_could_not_guess(tmp_path, cli):
    log = deliver(tmp_path, "day", bandit_day(1).rename_columns([*"abcde"]))
    assert "need your attention" in cli("init", tmp_path, log).err


def test_run_says_where_a_forgotten_role_goes(tmp_path, cli):
    log = tmp_path / "day.csv"
    log.write_text("time,promo,reward\n2020-01-01 10:00,a,1\n")
    cli("init", tmp_path / "shop", log)
    outcome = cli("run", tmp_path / "shop", "--until", "2020-01-02")
    assert outcome.status == 2
    assert "--action" in outcome.err
    assert "keys under [logs] in backtrail.toml" in outcome.err


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"logs": {"pth": "logs"}}, "[logs]: unknown option 'pth'. Did you mean 'path'?"),
        ({"logs": {"rewrad": "r"}}, "Did you mean 'reward'?"),
        ({"shedule": {"lag": 1}}, "Did you mean 'schedule'?"),
        ({"schedule": {"windwo": 1}}, "Did you mean 'window'?"),
        ({"schedule": {"window": 0}}, "window cannot be 0"),
        ({"schedule": {"start": None}}, "start is required"),
        ({"schedule": {"start": "Monday"}}, "'Monday' is not a time"),
        ({"schedule": {"every": "daily"}}, "'daily' is not a duration"),
        ({"schedule": {"every": 1}}, "Write it like 6h"),
        ({"schedule": {"timezone": "Europe/Pari"}}, "Did you mean 'Europe/Paris'?"),
        ({"training": {"algorithm": "cqll"}}, "Did you mean 'cql'?"),
        ({"promotion": {"rule": "alwys"}}, "Did you mean 'always'?"),
        ({"logs": {"path": "lgos"}}, "Did you mean 'logs'?"),
        ({"logs": {"path": None}}, "say where the logs come from"),
        ({"logs": {"function": "a:b"}}, "only one of path, function"),
        ({"logs": {"episode": "x"}}, 'Give terminated = "COLUMN", or idle'),
    ],
)
def test_a_wrong_key_or_value_is_refused_before_any_run(tmp_path, cli, tables, message):
    configure(tmp_path, **tables)
    deliver(tmp_path, "day", bandit_day(1))
    refused = cli("run", tmp_path, "--until", "2026-03-03")
    assert refused.status == 2
    assert message in refused.err
    assert not list(tmp_path.glob("runs/0*"))


def test_a_run_keeps_its_config_but_no_credentials(tmp_path):
    configure(tmp_path, logs={"storage_option": {"secret_key": "hunter2"}})
    kept = load_config(tmp_path).to_dict()
    assert kept["training"]["explore"] == 0.1
    assert "hunter2" not in str(kept)


def test_days_keep_their_local_hour_when_the_clocks_change():
    schedule = Schedule.parse({"start": "2026-03-28", "timezone": "Europe/Paris"})
    assert schedule.end(1) == datetime(2026, 3, 28, 23, tzinfo=UTC)
    assert schedule.end(2) == datetime(2026, 3, 29, 22, tzinfo=UTC)
    times = np.array(["2026-03-27T22:59", "2026-03-29T21:59", "2026-03-29T22:00"], "M8[us]")
    assert schedule.periods_of(times).tolist() == [0, 2, 3]
    assert schedule.due(schedule.moment("2026-03-30T00:00")) == 2
    assert schedule.due(schedule.moment("2026-03-29T23:59")) == 1
    assert schedule.due(schedule.moment("2020-01-01")) == 0
