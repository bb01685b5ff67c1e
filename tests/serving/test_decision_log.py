import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime

import httpx
import numpy as np
import pytest

import backtrail as bt
from backtrail.episodes import End
from backtrail.logs.formats.decision_log import is_decision_log, read_decisions
from backtrail.serving import create_app
from backtrail.spec import (
    BacktrailWarning,
    CompositeActions,
    ContinuousActions,
    DiscreteActions,
    Feature,
    LogError,
    ReadOptions,
)
from tests.policy.examples import (
    LABELS,
    PHOTO,
    PRICES,
    ROLES,
    TABULAR,
    X,
    fixed_policy,
    make_coding,
    make_config,
    policy_of,
)
from tests.serving.conftest import client_of, command, running


def test_the_log_is_read_with_no_flags_while_the_server_runs(serve, cli, tmp_path):
    client = serve(fixed_policy([2, 1, 0], features=(*TABULAR, PHOTO), explore=0.3), log=tmp_path)
    photo = np.arange(90).reshape(PHOTO.shape).tolist()
    row = {
        "x": "2.5",
        "member": "yes",
        "place": [1, None],
        "plan": "007",
        "town": None,
        "photo": photo,
    }
    first, second, alone, other = client.act(
        row | {"user": 1}, row | {"user": "1", "allowed": ["b"]}, row, row | {"user": 2, "x": 3}
    )
    client.reward(first, 1)
    client.reward(first, 2)
    client.reward(second, 4, terminated=True)
    client.reward(alone, 8)

    seen = cli("inspect", tmp_path, "--json").json
    assert (seen["format"], seen["rows"], seen["mean_return"]) == ("decisions", 4, 5)
    assert seen["ends"] == {"terminated": 2, "truncated": 0, "open": 1}
    assert any("1 of 4 decisions have no reward" in warning for warning in seen["warnings"])

    logs = bt.read(tmp_path)
    names = logs.options.episode, logs.options.time, logs.options.action, logs.options.reward
    assert names == (("user",), "step", ("offer",), "spend")
    episodes = logs.load()
    order = np.argsort(episodes.time)
    decisions = (first, second, alone, other)
    labels = np.array(episodes.spec.actions.labels)
    assert labels[episodes.action[order]].tolist() == [one["action"] for one in decisions]
    assert episodes.propensity[order].tolist() == [one["propensity"] for one in decisions]
    assert episodes.reward[order].tolist() == [3, 4, 8, 0]
    assert episodes.allowed[order].sum(axis=1).tolist() == [3, 1, 3, 3]
    assert episodes.features["x"][order].tolist() == [2.5, 2.5, 2.5, 3]
    assert episodes.features["member"].tolist() == [1] * 4
    np.testing.assert_array_equal(episodes.features["place"][0], [1, np.nan])
    assert episodes.features["photo"][0].tolist() == photo
    assert next(f for f in logs.spec.features if f.name == "plan").categories == ("007",)


@pytest.mark.parametrize(
    "actions",
    [
        DiscreteActions(labels=(0, 2, 3)),
        DiscreteActions(labels=(("a", 1), ("b", 2)), parts=("kind", "size")),
        DiscreteActions(labels=((0, 1), (1, 2))),
        PRICES,
        ContinuousActions(low=(0, 0), high=(1, 2), shape=(2,), declared=True),
        CompositeActions(spaces=(LABELS, PRICES), parts=("kind", "price")),
    ],
    ids=lambda actions: actions.kind,
)
def test_actions_of_every_kind_read_back(serve, tmp_path, actions):
    coding = make_coding((Feature(name="obs.speed", kind="number"),), actions)
    config = make_config(coding)
    policy = policy_of(coding, config, config.build(), ReadOptions(), explore=0.9)
    decisions = serve(policy, log=tmp_path, seed=0).act(*[{"obs": {"speed": 1}}] * 30)
    logs = bt.read(tmp_path)
    episodes = logs.load()
    assert (logs.spec.actions.kind, len(episodes)) == (actions.kind, 30)
    assert (episodes.ends == End.TERMINATED).all()
    ((_, distribution),) = policy.distributions_over(episodes)
    logged = distribution.propensity_of(episodes.action)
    assert logged[np.argsort(episodes.time)] == pytest.approx(
        [one["propensity"] for one in decisions]
    )


def test_a_retry_counts_once_even_after_a_restart(tmp_path):
    policy = fixed_policy([2, 1, 0])
    with running(policy, log=tmp_path) as client:
        first, second = client.act({"x": 1}, {"x": 2})
        assert not client.reward(first, 5, idempotency_key="order-1")["duplicate"]
    with running(policy, log=tmp_path) as client:
        body = {"id": first["id"], "reward": 5}
        assert client.post("/reward", json=body, headers={"Idempotency-Key": "order-1"}).json()[
            "duplicate"
        ]
        conflict = client.post("/reward", json=body | {"reward": 6, "idempotency_key": "order-1"})
        assert conflict.status_code == 409
        client.reward(second, 1, idempotency_key="order-1")
    assert read_decisions(tmp_path)[0]["spend"].to_pylist() == [5, 1]


def test_ends_and_waiting_follow_the_policy_and_the_options(serve, tmp_path):
    def ends(name, roles):
        serve(fixed_policy([2, 1, 0], roles=roles), log=tmp_path / name).act({"x": 1, "user": 1})
        return bt.read(tmp_path / name).load().ends.tolist()

    assert ends("plain", ROLES) == [End.TERMINATED]
    assert ends("flagged", ROLES.replace(terminated="done")) == [End.OPEN]
    assert ends("idle", ROLES.replace(idle="14d")) == [End.OPEN]

    client = serve(fixed_policy([2, 1, 0]), log=tmp_path / "waiting", reward_wait="1h")
    client.act({"x": 1}, {"x": 2})
    with pytest.warns(BacktrailWarning, match="may still come"), pytest.raises(LogError):
        bt.read(tmp_path / "waiting")
    with closing(sqlite3.connect(tmp_path / "waiting" / "decisions.sqlite")) as database, database:
        database.execute(
            "UPDATE decisions SET time = time - 7200000000 WHERE content LIKE '%\":2%'"
        )
    logs = bt.read(tmp_path / "waiting")
    assert logs.load().features["x"].tolist() == [2]
    assert any("1 decisions of the last 3600 seconds" in warning for warning in logs.warnings)


def test_two_servers_share_a_log_and_a_period_is_read_alone(serve, tmp_path):
    servers = [
        serve(fixed_policy(scores), log=tmp_path / "log") for scores in ([1, 0, 0], [0, 1, 0])
    ]
    early = servers[0].act({"x": 1})
    time.sleep(0.002)
    middle = datetime.now(UTC)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda client: [client.act(*[{"x": 1}] * 500) for _ in range(4)], servers))
    servers[1].reward(early[0], 3)
    assert is_decision_log(tmp_path / "log") and not is_decision_log(tmp_path)
    assert read_decisions(tmp_path / "log", until=middle)[0]["spend"].to_pylist() == [3]
    assert len(read_decisions(tmp_path / "log", since=middle)[0]) == 4000
    # An archive of the folder has the rows that SQLite still keeps in its side file.
    assert bt.read(shutil.make_archive(tmp_path / "copy", "zip", tmp_path / "log")).rows == 4001


def test_a_log_that_does_not_fit_is_refused(tmp_path):
    with running(fixed_policy([2, 1, 0]), log=tmp_path) as client:
        client.act(*[{"x": 1}] * 500)
    with pytest.raises(LogError, match="another kind of action"):
        create_app(fixed_policy([0.5], PRICES), log=tmp_path)
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "log.sqlite").write_bytes(
        (tmp_path / "decisions.sqlite").read_bytes()[:30_000]
    )
    with pytest.raises(LogError, match=r"log\.sqlite"):
        bt.read(tmp_path / "cut")
    with closing(sqlite3.connect(tmp_path / "decisions.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(LogError, match="Upgrade backtrail"):
        bt.read(tmp_path / "decisions.sqlite")
    with pytest.raises(LogError, match="Upgrade backtrail"):
        create_app(fixed_policy([2, 1, 0]), log=tmp_path)


def test_a_decision_that_cannot_be_logged_is_not_answered(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("backtrail.serving.decision_log.BUSY_SECONDS", 0.01)
    client = serve(fixed_policy([2, 1, 0]), log=tmp_path)
    with closing(sqlite3.connect(tmp_path / "decisions.sqlite")) as database:
        database.execute("BEGIN IMMEDIATE")
        for count in (1, 2):
            assert client.post("/act", json={"rows": [{"x": 1}] * count}).status_code == 503
    client.act({"x": 1}, {"x": 2})
    assert bt.read(tmp_path).rows == 2


@pytest.mark.slow
def test_a_kill_under_load_loses_nothing_that_was_answered(tmp_path):
    fixed_policy([2, 1, 0], features=(X,), explore=0.5).save(tmp_path / "policy")
    answered, acknowledged = {}, {}

    def load(address, rows):
        with client_of(address) as client, suppress(httpx.TransportError):
            while True:
                decisions = client.act(*[{"x": 1}] * rows)
                answered.update({one["id"]: one["action"] for one in decisions})
                client.reward(decisions[0], rows)
                acknowledged[decisions[0]["id"]] = rows

    arguments = tmp_path / "policy", "--log", tmp_path / "log"
    with ThreadPoolExecutor(4) as pool, command(*arguments) as (process, address):
        loads = [pool.submit(load, address, rows) for rows in (1, 1, 3, 20)]
        while len(acknowledged) < 300 and not any(one.done() for one in loads):
            time.sleep(0.01)
    assert [one.exception() for one in loads] == [None] * 4
    assert len(acknowledged) >= 300

    logged = {row["decision_id"]: row for row in read_decisions(tmp_path / "log")[0].to_pylist()}
    assert {id: logged[id]["offer"] for id in answered} == answered
    assert {id: logged[id]["spend"] for id in acknowledged} == acknowledged

    with command(*arguments) as (process, address), client_of(address) as client:
        client.reward({"id": next(iter(answered))}, 1000)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(), process.stderr.read()) == (0, "")
    assert [file.name for file in (tmp_path / "log").iterdir()] == ["decisions.sqlite"]
    assert bt.read(tmp_path / "log").load().reward.max() >= 1000


def test_further_outcomes_add_up_beside_the_reward(serve, tmp_path):
    policy = fixed_policy([1, 0, 0])
    policy = policy.replace(read_options=policy.read_options.replace(outcomes=["complaints"]))
    client = serve(policy, log=tmp_path, outcomes="minutes")
    first, second, _ = client.act(*[{"x": 1}] * 3)
    for _ in range(2):
        client.reward(first, 5, outcomes={"complaints": 1, "minutes": 2}, idempotency_key="once")
    client.reward(first, 0, outcomes={"minutes": 0.5})

    def status(decision, **fields):
        return client.post("/reward", json={"id": decision["id"], **fields}).status_code

    assert status(second, outcomes={"complaints": True}) == 200
    assert status(first, reward=5, outcomes={"complaints": 2}, idempotency_key="once") == 409
    for bad in ({"returns": 1}, {"minutes": "many"}, {"minutes": None}, [1]):
        assert status(second, reward=1, outcomes=bad) == 422
    episodes = bt.read(tmp_path).load()
    assert episodes.reward.tolist() == [5, 0, 0]
    outcomes = {name: values.tolist() for name, values in episodes.outcomes.items()}
    assert outcomes == {"complaints": [1, 1, 0], "minutes": [2.5, 0, 0]}
    with pytest.raises(bt.BacktrailError, match="--outcomes cannot name 'x'"):
        serve(policy, outcomes="x")
