"""Stores one of everything as this version writes it: `python -m tests.stored.make FOLDER`.

`expected.json` holds what this version answered, which every later one must answer too.
"""

import json
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

import backtrail as bt
from backtrail.demo import ROLES, simulate
from tests.pipeline.projects import configure, deliver_days, end_of
from tests.serving.conftest import running
from tests.training.logs import interrupt_at

TINY = {"algorithm": "cql", "hidden": [3], "updates": 20, "batch_size": 8, "set": {"embedding": 2}}
ROWS = [
    {
        "user": 1,
        "sent_at": "2026-03-02",
        "visit": 1,
        "plan": "basic",
        "engagement": 3,
        "recent_discounts": 0,
    },
    {
        "user": 1,
        "sent_at": "2026-03-03",
        "visit": 2,
        "plan": "new",
        "engagement": None,
        "recent_discounts": 1,
    },
]
NEW_ITEM = {"item": "honey", "sweetness": 3}
PROJECT = """[logs]
path = "log.csv"
episode = "user"
time = "sent_at"
action = "offer"
reward = "spend"
terminated = "terminated"

[schedule]
start = 2026-03-02
min_transitions = 1

[training]
algorithm = "cql"
hidden = [3]
updates = 20
batch_size = 8
set = {embedding = 2}

[promotion]
rule = "always"
"""


def chances(policy):
    answers = bt.load(policy).with_rule(sample=True).act(ROWS, probabilities=True)
    return [row["p_tips"] for row in answers]


def table_chances(policy):
    """With those of its stages, which `evaluate` acts by."""
    policy = bt.load(policy)
    return [
        row["p_tips"]
        for each in (policy, *policy.stages)
        for row in each.act(ROWS, probabilities=True)
    ]


def new_item_scores(policy):
    rows = [{"taste": 1}, {"taste": -1}]
    answers = bt.load(policy).act(
        rows, action_table=[NEW_ITEM, {"item": "item1", "sweetness": 0}], scores=True
    )
    return [row[f"score_{item}"] for row in answers for item in ("honey", "item1")]


def make_catalogue():
    """More items than a store keeps as a mask, and a served decision that brought its own."""
    rng = np.random.default_rng(0)
    items, sweetness = [f"item{n}" for n in range(300)], rng.normal(size=300).round(2)
    taken, taste = rng.integers(299, size=600), rng.choice([-1, 1], 600)
    rows = {
        "taste": taste,
        "item": [items[n] for n in taken],
        "allowed": [items[n : n + 2] for n in taken],
        "reward": taste * sweetness[taken],
    }
    table = pa.table({"item": items, "sweetness": sweetness})
    logs = bt.read(pa.table(rows), action="item", allowed="allowed", action_table=table)
    logs.write("catalogue-store")
    bt.train(logs, algorithm="linear", out="catalogue")
    with running("catalogue", log="catalogue-decisions", outcomes=["returned"]) as client:
        (decision,) = client.act({"taste": 1}, candidates=["item0", NEW_ITEM])
        client.reward(decision, 3, outcomes={"returned": 1})
    return new_item_scores("catalogue")


def make_gated_project():
    """It promotes in run 1, and holds a day's evidence on that policy."""
    project = configure(Path("gated"), promotion={"rule": "better", "rollback": True})
    deliver_days(project.path, [1, 2], rows=100)
    live = project.run(end_of(2))["live"]
    for report in list(project.path.rglob("report.html")):
        report.unlink()
    return live


def make():
    bt.write_table(simulate(12, seed=0), "log.csv")
    logs = bt.read("log.csv", **ROLES)
    logs.write("store")
    bt.train(logs, out="policy", **TINY)
    bt.train(logs, out="recurrent", encoder="gru", previous_action=True, **TINY)
    with suppress(KeyboardInterrupt):
        bt.train(logs, out="interrupted", callbacks=[interrupt_at(10)], **TINY)
    with running("policy", log="decisions") as client:
        client.reward(client.act(*ROWS)[1], 12.5, terminated=True)
    Path("project").mkdir()
    shutil.copy("log.csv", "project")  # A project names files outside it by their whole path.
    Path("project/backtrail.toml").write_text(PROJECT)
    live = bt.Project("project").run(until="2026-03-04")["current"]
    bt.train(logs, out="transformer", encoder="transformer", **TINY | {"hidden": [4]})
    more = bt.read(simulate(60, seed=1), **ROLES)
    bt.train(more, out="auto", explore=0.1, limit="share:tips<=0.4")
    bt.train(more, out="rules", algorithm="rules", explore=0.1)
    expected = {
        "transformer": chances("transformer"),
        "auto": table_chances("auto"),
        "rules": table_chances("rules"),
        "catalogue": make_catalogue(),
        "gated": make_gated_project(),
        "policy": chances("policy"),
        "recurrent": chances("recurrent"),
        "live": chances(live),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    # TensorBoard names its files after the machine.
    for events in list(Path().rglob("tensorboard")):
        shutil.rmtree(events)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with chdir(sys.argv[1]):
        make()
