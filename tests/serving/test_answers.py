import asyncio
import json
from collections import Counter

import numpy as np
import pytest

import backtrail as bt
from backtrail.serving.histories import Histories
from backtrail.serving.options import ServeOptions
from backtrail.serving.service import Service
from backtrail.spec import ReadOptions
from tests.policy.examples import (
    ENCODERS,
    PLAN,
    PRICES,
    WEIGHTS,
    X,
    chances,
    example_policy,
    example_rows,
    fixed_policy,
)


def test_act_probabilities(serve):
    client = serve(fixed_policy([2, 1, 0], explore=0.3), seed=0)
    decisions = [one for _ in range(10) for one in client.act(*[{"x": 0}] * 1000)]
    assert Counter(one["action"] for one in decisions)["a"] == pytest.approx(8000, abs=160)
    stated = {(one["action"], round(one["propensity"], 9)) for one in decisions}
    assert stated == {("a", 0.8), ("b", 0.1), ("c", 0.1)}
    assert len({one["id"] for one in decisions}) == 10_000

    greedy = serve(fixed_policy([2, 1, 0], explore=0.3), explore=0).act(*[{"x": 0}] * 100)
    assert {(one["action"], one["propensity"]) for one in greedy} == {("a", 1)}


def test_scaler_saved(serve, tmp_path):
    rng = np.random.default_rng(0)
    x, action = rng.uniform(1000, 1010, 2000), rng.choice(["hi", "lo"], 2000)
    logs = bt.read({"x": x, "action": action, "reward": 1.0 * ((x > 1005) == (action == "hi"))})
    policy = bt.train(logs, algorithm="linear")
    policy.save(tmp_path / "policy")
    client, rows = serve(tmp_path / "policy"), [{"x": 1001}, {"x": 1009}]
    assert [one["action"] for one in client.act(*rows)] == ["lo", "hi"]
    assert [client.act(row)[0]["action"] for row in rows] == ["lo", "hi"]
    assert client.act(rows[0])[0]["version"] == policy.version


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("encoder", ENCODERS)
def test_the_server_agrees_with_act(serve, encoder, weights):
    policy = example_policy(encoder, weights)
    client, rows, answered = serve(policy), example_rows(policy, lengths=(11, 1, 3)), {}
    # Episodes are interleaved, and each later row sees the action and reward of the one before.
    for step in range(11):
        due = [place for place, row in enumerate(rows) if row["step"] == step]
        decisions = client.act(*(rows[place] for place in due), probabilities=True)
        for place, decision in zip(due, decisions, strict=True):
            rows[place]["offer"] = decision["action"]
            answered[place] = [decision["probabilities"][label] for label in "abc"]
            assert decision["propensity"] == decision["probabilities"][decision["action"]]
            if policy.has_memory:
                client.reward(decision, rows[place]["spend"])
    expected = chances(policy.act(rows, probabilities=True))
    assert np.array([answered[place] for place in range(len(rows))]) == pytest.approx(
        expected, abs=1e-5
    )
    assert expected.std(axis=0).max() > 1e-4 or weights == "dummy"


def test_allowed_actions_and_agents(serve):
    first, second = fixed_policy([2, 1, 0]), fixed_policy([0, 1, 2])
    team = first.replace(
        subpolicies={"one": first.subpolicy_for(), "two": second.subpolicy_for()},
        policy_of={"ann": "one", "bo": "two"},
        read_options=ReadOptions(agent="who", allowed="open"),
    )
    client = serve(team, explore=0.2)
    rows = [{"who": "bo"}, {"who": "ann", "open": ["b", "c"]}, {"who": "bo", "open": [1, 0, 0]}]
    decisions = client.act(*({"x": 1} | row for row in rows), probabilities=True)
    found = np.array([list(one["probabilities"].values()) for one in decisions])
    assert found == pytest.approx(np.array([[1 / 15, 1 / 15, 13 / 15], [0, 0.9, 0.1], [1, 0, 0]]))
    for row in ({"x": 1}, {"x": 1, "who": "cy"}):
        refusal = client.post("/act", json={"rows": [{"x": 1, "who": "ann"}, row]})
        assert (refusal.status_code, refusal.json()["field"], refusal.json()["row"]) == (
            422,
            "who",
            1,
        )


def test_plain_rules_are_served_and_their_logs_read_back(serve, tmp_path):
    even = serve("uniform", actions="a,b,c,d", log=tmp_path / "even", seed=0).act(*[{}] * 100)
    assert {(one["action"], one["propensity"]) for one in even} == {(x, 0.25) for x in "abcd"}
    assert bt.read(tmp_path / "even").load().propensity.tolist() == [0.25] * 100

    (always,) = serve("always:b", actions="a,b", explore=0.2).act({}, probabilities=True)
    assert always["probabilities"] == pytest.approx({"a": 0.1, "b": 0.9})
    (price,) = serve("uniform", action_bounds="5,15").act({})
    assert 5 <= price["action"] <= 15 and price["propensity"] == pytest.approx(0.1)

    client = serve("column:wish", actions="a,b", log=tmp_path / "wishes")
    assert [one["action"] for one in client.act({"wish": "b"}, {"wish": "a"})] == ["b", "a"]
    assert client.post("/act", json={"rows": [{"wish": "z"}]}).status_code == 422
    assert client.get("/openapi.json").is_success and bt.read(tmp_path / "wishes").rows == 2
    with pytest.raises(bt.BacktrailError, match="--actions"):
        serve("uniform")


def test_two_parsers(serve, tmp_path):
    """Midnight in Tokyo is 15:00 UTC of the day before, which is 1,772,377,200 seconds."""
    roles = ReadOptions(format="csv", read_option={"timezone": "Asia/Tokyo"})
    client = serve(fixed_policy([0, 1, 0], features=(X, PLAN), roles=roles), log=tmp_path)
    client.act({"x": "2026-03-02 00:00", "plan": " free "}, {"x": "2026-03-02", "plan": "free"})
    logs = bt.read(tmp_path)
    assert logs.load().features["x"].tolist() == [1_772_377_200] * 2
    assert logs.spec.features[1].categories == ("free",)
    retrained = bt.train(logs, algorithm="constant")
    (parsed,) = retrained.agents.parsers["default"].values([{"x": "2026-03-02", "plan": "free"}])
    assert parsed["x"] == 1_772_377_200


def test_a_deterministic_continuous_action_has_no_propensity(serve):
    (decision,) = serve(fixed_policy([0.5], PRICES)).act({"x": 1})
    assert (decision["action"], decision["propensity"]) == (pytest.approx(450), None)


def test_an_unseen_category_is_answered_and_counted(serve):
    client = serve(fixed_policy([0, 1, 0], features=(X, PLAN)))
    decisions = client.act(*({"x": 1, "plan": plan} for plan in ("free", "trial", "student", None)))
    assert [one["action"] for one in decisions] == ["b"] * 4
    assert client.metric('unseen_categories_total{feature="plan"}') == 2
    assert client.metric("decisions_total") == 4
    assert client.metric('requests_total{route="/act",status="200"}') == 1


def test_the_answer_says_when_a_history_starts_afresh(serve):
    policy = example_policy("lstm")
    client, row = serve(policy, max_episodes=2), example_rows(policy)[0]

    def steps(*users):
        decisions = client.act(*(row | {"user": user} for user in users))
        assert all(one["afresh"] == (one["step"] == 0) for one in decisions)
        return [one["step"] for one in decisions], decisions[-1]

    assert steps(7, "7", "bo", None, None, 7)[0] == [0, 1, 0, 0, 0, 2]
    assert client.post("/act", json={"rows": [row | {"user": 7}, {}]}).status_code == 422
    assert steps(7, "cy")[0] == [3, 0]
    assert (client.metric("histories "), client.metric("histories_dropped_total")) == (2, 1)
    found, last = steps("bo", "cy")
    assert found == [0, 1]
    client.reward(last, 1, terminated=True)
    assert steps("bo", "cy")[0] == [1, 0]


def test_a_silent_episode_is_forgotten():
    class LivePolicy:
        def forget(self, handle):
            forgotten.append(handle)

    now, forgotten = [0], []
    histories = Histories(10, age=60, clock=lambda: now[0])
    for now[0], key in ((0, "a"), (10, "b"), (20, "a")):
        histories.advance(key, LivePolicy(), key.upper())
    now[0] = 75
    assert (histories.trim(), forgotten, histories.get("a").steps) == (1, ["B"], 2)


def test_requests_that_arrive_together_are_answered_apart(tmp_path):
    service = Service(fixed_policy([2, 1, 0]), ServeOptions(log=tmp_path), print)
    bodies = [
        {"rows": [{"x": 1}, {"x": 2, "allowed": ["c"]}]},
        {"rows": [{"x": 1, "allowed": ["b"]}], "probabilities": True},
    ]

    async def ask(*bodies):
        asking = [service.act(json.dumps(body).encode()) for body in bodies]
        return await asyncio.gather(*asking, return_exceptions=True)

    *spoiled, refused = asyncio.run(ask(*bodies, {"rows": [{"x": "much"}]}))
    assert (refused.row, refused.field) == (0, "x")
    for first, second in (asyncio.run(ask(*bodies)), spoiled):
        found = [
            (one["action"], one.get("probabilities"))
            for one in first["decisions"] + second["decisions"]
        ]
        assert found == [("a", None), ("c", None), ("b", {"a": 0, "b": 1, "c": 0})]
    service.close()
    assert bt.read(tmp_path).rows == 6
