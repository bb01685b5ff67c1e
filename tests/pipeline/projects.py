"""Small projects. All share one tiny model and similar logs, since each new shape is compiled."""

import json
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.csv

import backtrail as bt
from backtrail.pipeline import Project

START = datetime(2026, 3, 2)
QUICK = {"algorithm": "linear"}
TINY = {
    "algorithm": "dqn",
    "updates": 20,
    "hidden": [8],
    "batch_size": 32,
    "log_every": 20,
    "set": {"held_out": 0},
}


def end_of(period):
    return START + timedelta(days=period)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return value.isoformat() if isinstance(value, datetime) else json.dumps(value)


def configure(folder, **tables):
    """Write a config. A value of None takes a default key away."""
    defaults = {
        "logs": {"path": "logs", "time": "at", "action": "offer"},
        "schedule": {"start": START, "window": 3},
        "training": QUICK,
        "promotion": {"rule": "always"},
    }
    lines = []
    for name in defaults | tables:
        if name == "steps":
            lines.insert(0, f"steps = {toml(tables[name])}")
            continue
        table = defaults.get(name, {}) | tables.get(name, {})
        lines += [f"[{name}]", *(f"{k} = {toml(v)}" for k, v in table.items() if v is not None)]
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    (folder / "backtrail.toml").write_text("\n".join(lines))
    return Project(folder)


def bandit_day(period, rows=40, pays=None, **columns):
    """One-off decisions, taken at random. By default `push` pays 1 and `email` 0."""
    pays = pays or {"email": 0, "push": 1}
    rng = np.random.default_rng([period + 100, rows])
    offers = rng.permutation(np.resize(list(pays), rows))
    table = {
        "at": np.datetime64(end_of(period - 1), "s") + np.arange(rows),
        "x": rng.random(rows),
        "offer": offers,
        "reward": [float(pays[offer]) for offer in offers],
        "propensity": np.full(rows, 1 / len(pays)),
    }
    return pa.table({name: cells for name, cells in (table | columns).items() if cells is not None})


def deliver(folder, name, table):
    path = folder / "logs" / f"{name}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(table, path)
    return path


def deliver_days(folder, periods, **options):
    for period in periods:
        deliver(folder, f"day-{period}", bandit_day(period, **options))


def column(status, key):
    return [run.get(key) for run in status["runs"]]


def played_day(project, period, effect, rows=1000, **columns):
    """A day that the live policy decides, or else a coin. `push` adds `effect` to normal noise."""
    rng = np.random.default_rng([period, rows])
    day = bandit_day(period, rows, reward=None)
    if project.current:
        day = bt.load(project.current).act(day.select(["at", "x"]), seed=period)
    pushed = np.array(day["offer"].to_pylist()) == "push"
    columns["reward"] = lambda pushed: effect * pushed + rng.normal(size=rows)
    for name, make in columns.items():
        day = day.append_column(name, pa.array(make(pushed)))
    return day


def play(project, effects, **options):
    """Deliver and run one day after another. Gives the last status."""
    for period, effect in enumerate(effects, len(project.status()["runs"]) + 1):
        deliver(project.path, f"day-{period}", played_day(project, period, effect, **options))
        status = project.run(end_of(period))
    return status
