"""Stores one of everything as this version writes it: `python -m tests.stored.make FOLDER`.

`expected.json` holds what this version answered, which every later one must answer too.
"""

import json
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path

import backtrail as bt
from backtrail.demo import ROLES, simulate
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
PROJECT = """[logs]
path = "../log.csv"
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
    Path("project/backtrail.toml").write_text(PROJECT)
    live = bt.Project("project").run(until="2026-03-04")["current"]
    expected = {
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
