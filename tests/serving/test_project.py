"""The whole loop through HTTP: serve, log, run, and be answered by the promoted policy."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Event

import numpy as np
import pyarrow.parquet as pq

import backtrail as bt
from backtrail.demo import OFFERS, Process
from backtrail.pipeline.layout import policy_folder
from backtrail.pipeline.live import Promotions, switch
from tests.policy.examples import fixed_policy

CONFIG = """
[logs]
path = "logs/"
episode = "user"
time = "sent_at"
action = "offer"
reward = "spend"
terminated = "terminated"

[schedule]
start = {start:%Y-%m-%dT%H:%M:%S}
every = "7d"
window = 2

[training]
algorithm = "{algorithm}"
explore = 0.3

[promotion]
rule = "always"
"""


def play(client, process, customers, rng):
    """Every customer's visits, side by side. Returns the rows made and the money spent."""
    users = 10**6 + np.arange(customers)
    states, made, total = process.first_states(customers, rng), 0, 0.0
    while len(users):
        rows = process.states.take(states).to_pylist()
        decisions = client.act(
            *(row | {"user": int(u)} for row, u in zip(rows, users, strict=True))
        )
        offers = np.array([OFFERS.index(decision["action"]) for decision in decisions])
        spends, states = process.step(states, offers, rng)
        for decision, spend, state in zip(decisions, spends, states, strict=True):
            if spend or state < 0:
                client.reward(decision, spend, terminated=bool(state < 0))
        made, total = made + len(users), total + spends.sum()
        users, states = users[states >= 0], states[states >= 0]
    return made, total


def test_served_decisions_train_the_next_policy_which_then_answers(serve, cli, tmp_path):
    process, now = Process(), datetime.now(UTC).replace(tzinfo=None)
    start = now - timedelta(days=8)

    def run(algorithm, days):
        (tmp_path / "backtrail.toml").write_text(CONFIG.format(start=start, algorithm=algorithm))
        return cli("run", tmp_path, "--until", (start + timedelta(days)).isoformat(), "--json").json

    (tmp_path / "logs").mkdir()
    pq.write_table(old := process.simulate(40, 0, start=start), tmp_path / "logs" / "old.parquet")
    first = bt.load(run("constant", days=7)["current"])
    client = serve(tmp_path, poll="0.02s", seed=0)
    made, total = play(client, process, 500, np.random.default_rng(0))
    seen = cli("inspect", tmp_path / "decisions", "--json").json
    assert (seen["rows"], seen["ends"]["terminated"]) == (made, 500)
    assert np.isclose(seen["mean_return"], total / 500)

    status = run("linear", days=14)
    second = bt.load(status["current"])
    assert (status["runs"][1]["rows"], status["runs"][1]["promoted"]) == (made + len(old), True)
    assert process.value(second) > process.value(first)
    client.wait_for(version=second.version)
    row = process.states.slice(0, 1).to_pylist()[0]
    assert client.act(row)[0]["version"] == second.version != first.version

    # Switches back and forth drop no request.
    stop, versions = Event(), []

    def ask():
        while not stop.wait(0.005):
            versions.append(client.act(row)[0]["version"])

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            assert cli("rollback", tmp_path).status == 0
            client.wait_for(version=first.version)
            assert cli("promote", tmp_path).status == 0
            client.wait_for(version=second.version)
        finally:
            stop.set()
    asking.result()
    assert set(versions) <= {first.version, second.version} and versions


def test_the_old_policy_stays_while_the_new_one_fails_to_load(serve, tmp_path):
    (tmp_path / "backtrail.toml").touch()
    old, new = fixed_policy([1, 0, 0]), fixed_policy([0, 1, 0])
    old.save(policy_folder(tmp_path, 1))
    new.save(damaged := policy_folder(tmp_path, 2))
    for weights in damaged.glob("*.safetensors"):
        weights.write_bytes(weights.read_bytes()[:50])
    switch(tmp_path, Promotions((1,), (1,)))
    client = serve(tmp_path, poll="0.02s")

    switch(tmp_path, Promotions((1, 2), (1, 2)))
    client.wait_for(stale=True, version=old.version)
    assert client.act({"x": 1})[0]["action"] == "a"
    assert client.metric("policy_load_failures_total") == 1

    new.save(tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", damaged, dirs_exist_ok=True)
    client.wait_for(stale=False, version=new.version)
    assert client.act({"x": 1})[0]["action"] == "b"
