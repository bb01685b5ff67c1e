"""Projects whose actions have features, and change from day to day."""

import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

import backtrail as bt
from backtrail.pipeline import Project
from backtrail.pipeline.layout import policy_folder
from tests.pipeline.projects import bandit_day, column, configure, deliver, end_of
from tests.serving.conftest import running


def style_of(item):
    return float(np.sin(int(item.removeprefix("item"))))


def stock(folder, numbers, name="items"):
    items = [f"item{number}" for number in numbers]
    deliver(folder, name, pa.table({"offer": items, "style": [*map(style_of, items)]}))
    return items


def shown_at_random(day, items, rows=1500):
    """An item pays its style to rows with `x` of 1, and the opposite to the others."""
    rng = np.random.default_rng(day)
    x, offers = rng.choice([-1.0, 1.0], rows), rng.choice(items, rows)
    reward = rng.normal(x * [*map(style_of, offers)], 0.5)
    chances = np.full(rows, 1 / len(items))
    return bandit_day(day, rows, x=x, offer=offers, reward=reward, propensity=chances)


def test_a_project_learns_and_judges_while_its_catalogue_turns_over(tmp_path):
    """The table lies among the logs, and on the third day it has no item of the first."""
    logs, promotion = {"action_table": "logs/items.csv"}, {"rule": "better", "rollback": True}
    project = configure(tmp_path, logs=logs, promotion=promotion)
    for day in (1, 2, 3):
        items = stock(tmp_path, range(60 * day, 60 * day + 120))
        deliver(tmp_path, f"{day}", shown_at_random(day, items))
        status = project.run(end_of(day))
    assert column(status, "warnings") == [[], [], []]
    assert (status["live_run"], status["live"]["verdict"]) == (1, "better")
    # The best item pays 1 and the logger 0, and a tenth of the decisions explore.
    assert 0.75 < status["live"]["observed"]["estimate"] < 1.1
    latest = bt.load(policy_folder(tmp_path, 3)).with_rule(explore=0)
    assert latest.training["rows"] == 4500 and list(latest.action_table.labels) == items
    assert style_of(latest.act({"x": 1})["offer"]) > 0.9


def test_a_served_project_follows_its_table_and_learns_from_what_it_served(tmp_path):
    """The new item has the best style, and pays 5 more than that says."""
    yesterday = datetime.now(UTC).replace(tzinfo=None, microsecond=0) - timedelta(hours=25)
    day = shown_at_random(1, stock(tmp_path, range(120), "../items"))
    deliver(tmp_path, "1", day.set_column(0, "at", pa.array([yesterday] * len(day))))
    project = configure(tmp_path, logs={"action_table": "items.csv"}, schedule={"start": yesterday})
    project.run()
    with running(tmp_path, poll="0.02s", seed=0) as client:
        version = client.act({"x": 1})[0]["version"]
        deliver(tmp_path, "../items", pa.table({"offer": ["item0", "new"], "style": [0, 1.0]}))
        deadline = time.monotonic() + 30
        while client.act({"x": 0})[0]["action"] not in ("item0", "new"):
            assert time.monotonic() < deadline
        decisions = client.act(*[{"x": x} for x in [1, -1] * 60])
        for decision, x in zip(decisions, [1, -1] * 60, strict=True):
            client.reward(decision, (5 + x) * (decision["action"] == "new"))
    assert sum(decision["action"] == "new" for decision in decisions[::2]) > 45
    status = project.run(yesterday + timedelta(days=2))
    assert status["runs"][1]["rows"] > 1620 and status["runs"][1]["policy_version"] != version
    scores = bt.load(project.current).act({"x": 1}, scores=True)
    assert scores["score_new"] - scores["score_item0"] > 2


def test_init_names_the_table_from_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    deliver(tmp_path, "1", shown_at_random(1, stock(tmp_path, range(120), "../items")))
    project = Project.init("project", "logs", time="at", action_table="items.csv")
    assert 'action_table = "../items.csv"' in (project.path / "backtrail.toml").read_text()
