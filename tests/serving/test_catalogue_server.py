import json
import os
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import backtrail as bt
from backtrail.pipeline.layout import policy_folder
from backtrail.pipeline.live import Promotions, switch
from backtrail.spec import LogError
from tests.policy import catalogues
from tests.policy.catalogues import ITEMS, NEWER
from tests.policy.examples import example_policy, example_rows

SWEET = {"taste": 1.0}


def replace_file(path, text):
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


def as_csv(items):
    return pd.DataFrame(items).to_csv(index=False)


def test_the_server_follows_the_table_and_keeps_the_last_good_one(serve, tmp_path, capfd):
    (table := tmp_path / "items.csv").write_text(as_csv(ITEMS[:2]))
    client = serve(policy := catalogues.policy(), action_table=table, poll="0.02s")
    assert client.act(SWEET)[0]["action"] == "bread"
    replace_file(table, as_csv(NEWER))
    client.wait_for(actions=3)
    assert client.act(SWEET)[0].items() >= {"action": "honey", "version": policy.version}.items()
    bad = {
        "": "items.csv",
        "item,sweetness\ncake,1\n": "no column 'brand'",
        as_csv(ITEMS + ITEMS[:1]): "lemon",
    }
    for text, told in bad.items():
        replace_file(table, text)
        client.wait_for(stale=True, actions=3)
        assert client.act(SWEET)[0]["action"] == "honey"
        replace_file(table, as_csv(NEWER))
        client.wait_for(stale=False)
        assert (
            told in capfd.readouterr().err.partition("still serving the last good action table")[2]
        )
    table.unlink()
    client.wait_for(stale=True, actions=3)
    with pytest.raises(LogError, match=r"items\.csv"):
        serve(policy, action_table=table)


def test_a_request_carries_its_own_candidates_or_names_some(serve):
    client = serve(catalogues.policy())
    assert client.act(SWEET, candidates=NEWER)[0]["action"] == "honey"
    assert client.act(SWEET, candidates=["lemon", {"item": "bread"}])[0]["action"] == "bread"
    assert client.act(SWEET | {"allowed": ["lemon"]})[0]["action"] == "lemon"
    fudge = {"item": 7, "sweetness": "1.1", "brand": None}
    assert client.act(SWEET, candidates=["bread", fudge])[0]["action"] == 7
    (answer,) = client.act(SWEET, candidates=["cake", fudge], probabilities=True)
    assert answer["probabilities"] == {"cake": 1, "7": 0}
    assert client.act(SWEET)[0]["action"] == "cake"


def test_bad_candidates_are_refused_and_not_logged(serve, tmp_path):
    client, honey = serve(catalogues.policy(), log=tmp_path, max_rows=5), NEWER[0]
    for candidates, status, told in [
        ([], 422, "one or more"),
        (["honey"], 422, "Candidate 1, 'item': the action table does not have it"),
        ([honey, honey], 422, "Candidate 2, 'item': 'honey' is also candidate 1"),
        ([honey | {"item": 7}, honey | {"item": "7"}], 422, "also candidate 1"),
        (["cake", {"item": "jam", "sweetness": 1}], 422, "Candidate 2, 'brand'"),
        ([honey | {"sweetness": "very"}], 422, "Candidate 1, 'sweetness'"),
        ([honey | {"sweetness": 1e200}], 422, "Candidate 1, 'sweetness'"),
        *(([honey | {"item": bad}], 422, "'item'") for bad in (None, "", " a", [1], 2**70)),
        (["cake"] * 6, 413, "the limit is 5"),
    ]:
        answer = client.post("/act", json={"rows": [SWEET], "candidates": candidates})
        assert (answer.status_code, answer.json()["field"]) == (status, "candidates")
        assert told in answer.json()["error"]
    with closing(sqlite3.connect(tmp_path / "decisions.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM decisions").fetchone() == (0,)


def test_the_log_has_each_decisions_candidates_as_they_were_and_its_exact_chance(serve, tmp_path):
    policy = catalogues.policy().with_rule(explore=0.5)
    client, rows = (
        serve(policy, log=tmp_path, seed=0),
        [{"taste": t} for t in np.linspace(-1, 1.1, 9)],
    )
    odd = [NEWER[0] | {"item": label, "brand": None} for label in (7, "a|b", "lemon@1", "=1", "NA")]
    answers = client.act(*rows) + client.act(*rows, candidates=NEWER)
    answers += client.act(*(row | {"allowed": ["lemon", "cake"]} for row in rows))
    answers += client.act(*rows, candidates=["bread", *odd])
    for answer in answers:
        client.reward(answer, 1)
    episodes = bt.read(tmp_path).load()
    table = episodes.action_table
    assert [str(table.ids[at]) for at in episodes.action] == [str(own["action"]) for own in answers]
    offered = [sorted(table.columns["sweetness"][mask]) for mask in episodes.allowed[::9]]
    assert offered == [[-1, 0, 1], [-2, 0, 3], [-1, 1], [0, 3, 3, 3, 3, 3]]
    assert episodes.propensity.tolist() == [answer["propensity"] for answer in answers]
    ((_, again),) = policy.with_action_table(table).distributions_over(episodes)
    # Among the five that tie, the table's order decides which is the greedy one.
    assert again.propensity_of(episodes.action)[:27] == pytest.approx(episodes.propensity[:27])


def test_many_labels_keep_the_schema_the_answers_and_the_log_small(serve, tmp_path):
    items = pd.DataFrame({"item": np.arange(10_000), "sweetness": np.linspace(0, 1, 10_000)})
    policy = catalogues.policy().with_action_table(items.assign(brand="plain"))
    client = serve(policy, log=tmp_path)
    assert len(client.get("/openapi.json").content) < 10_000
    assert {answer["action"] for answer in client.act(*[SWEET] * 500)} == {9999}
    refused = client.post("/act", json={"rows": [SWEET] * 201, "probabilities": True})
    assert (refused.status_code, refused.json()["field"]) == (413, "probabilities")
    with closing(sqlite3.connect(tmp_path / "decisions.sqlite")) as database:
        assert database.execute("SELECT max(length(content)) FROM decisions").fetchone()[0] < 100


def test_a_served_project_follows_its_table_across_promotions(serve, tmp_path):
    (tmp_path / "backtrail.toml").write_text('[logs]\naction_table = "items.csv"\n')
    (tmp_path / "items.csv").write_text(as_csv(NEWER))
    first = catalogues.policy()
    second = first.with_rule(explore=1e-9)
    for run, policy in enumerate((first, second), 1):
        policy.save(policy_folder(tmp_path, run))
    switch(tmp_path, Promotions((1,), (1,)))
    client = serve(tmp_path, poll="0.02s")
    assert client.act(SWEET)[0]["action"] == "honey"
    replace_file(tmp_path / "items.csv", "item,sweet")
    client.wait_for(stale=True)
    switch(tmp_path, Promotions((1, 2), (1, 2)))
    client.wait_for(version=second.version)
    assert client.act(SWEET)[0]["action"] == "honey"
    replace_file(tmp_path / "items.csv", as_csv(ITEMS[:2]))
    client.wait_for(stale=False, actions=2)
    assert client.act(SWEET)[0]["action"] == "bread"


def test_a_network_with_memory_keeps_its_history_among_candidates_in_any_order(serve):
    policy = example_policy("gru")
    labels, rows = list(policy.spec.actions.labels), example_rows(policy, [4])
    client = serve(policy.with_action_table([{"offer": label} for label in labels[::-1]]), seed=0)
    answers = [
        client.act(row, candidates=labels[turn:] + labels[:turn], probabilities=True)[0]
        for turn, row in enumerate(json.loads(pd.DataFrame(rows).to_json(orient="records")))
    ]
    taken = pd.DataFrame(rows).assign(offer=[answer["action"] for answer in answers])
    served = [[answer["probabilities"][label] for label in labels] for answer in answers]
    expected = policy.act(taken, probabilities=True).filter(regex="^p_")
    np.testing.assert_allclose(served, expected, atol=1e-5)
