"""Logs that others wrote, against figures that were recorded apart from any reader."""

import json
from functools import cache

import numpy as np
import pytest

from backtrail.logs import read
from tests.conftest import DATA


def listed(folder):
    path = DATA / folder / "expected.json"
    entries = json.loads(path.read_text()) if path.exists() else {}
    return {f"{folder}/{entry.get('path', name)}": entry for name, entry in entries.items()}


PEER_WRITTEN = listed("peer-written")
EXPECTED = listed(".") | PEER_WRITTEN
OBD_ROLES = {"action": "item_id", "reward": "click", "propensity": "propensity_score"}


@cache
def logs_at(name):
    options = OBD_ROLES if "obd/" in name else {}
    if EXPECTED[name].get("actions_normalized"):
        options = {"normalized_actions": EXPECTED[name]["action_bounds"]}
    return read(DATA / name, **options)


def named_leaves(value, name="obs"):
    if isinstance(value, dict):
        return {k: v for key in value for k, v in named_leaves(value[key], f"{name}.{key}").items()}
    is_tuple = name == "obs" and isinstance(value[0], list)
    return named_leaves(dict(enumerate(value))) if is_tuple else {name: np.array(value)}


@pytest.mark.parametrize("name", EXPECTED)
def test_inspect_gives_the_recorded_figures(name):
    expected, summary = EXPECTED[name], logs_at(name).summary()
    assert (summary["rows"], summary["episodes"]) == (expected["rows"], expected["episodes"])
    assert summary["mean_return"] == pytest.approx(expected["mean_return"], abs=1e-5)
    for end in expected.keys() & {"terminated", "truncated"}:
        assert summary["ends"][end] == expected[end]


@pytest.mark.parametrize("name", PEER_WRITTEN)
def test_observations_and_actions_are_the_recorded_ones(name):
    expected, episodes = EXPECTED[name], logs_at(name).load()
    assert episodes.lengths.tolist() == expected["episode_lengths"]
    positions = {"first_observation": 0, "last_observation": episodes.rows - 1}
    assert (episodes.following[-1] >= 0) == expected["stores_final_observation"]
    if expected["stores_final_observation"]:
        positions["final_observation"] = episodes.following[-1]
    observations = episodes.observations()
    for key, position in positions.items():
        leaves = named_leaves(expected[key])
        assert observations.keys() == leaves.keys()
        for feature, value in leaves.items():
            np.testing.assert_allclose(observations[feature][position], value, atol=1e-5)
            assert observations[feature].shape[1:] == value.shape
    actions, first = episodes.spec.actions, episodes.action[0]
    first = actions.labels[first] if actions.kind == "discrete" else first.tolist()
    assert first == pytest.approx(expected["first_action"], abs=1e-5)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_store_reads_back_the_same(name, tmp_path):
    logs_at(name).write(tmp_path / "store")
    original, stored = logs_at(name).load(), read(tmp_path / "store").load()
    assert stored.spec == original.spec
    for part in (
        "offsets",
        "action",
        "reward",
        "ends",
        "propensity",
        "allowed",
        "following",
        "agent",
    ):
        np.testing.assert_equal(getattr(stored, part), getattr(original, part))
    np.testing.assert_equal(stored.observations(), original.observations())


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("./d3rlpy/cartpole_v1.1.0.h5", (1448, 134, 0)),
        ("./minari/door-human-v2", (0, 25, 0)),
        ("./reagent/cartpole_pre_timeline.json.gz", (94, 0, 7)),
        ("./rllib/json/cartpole-2019.json", (21, 0, 1)),
        ("./rllib/json/pendulum-enormous.zip", (0, 0, 82)),
    ],
)
def test_ends_are_as_the_publishers_describe(data, name, counts):
    ends = logs_at(name).summary()["ends"]
    assert (ends["terminated"], ends["truncated"], ends["open"]) == counts


def test_a_time_limit_applies_to_a_timeline(data):
    ends = read(data / "reagent/cartpole_pre_timeline.json.gz", time_limit=200).summary()["ends"]
    assert ends == {"terminated": 48, "truncated": 46, "open": 7}


def test_a_slate_is_two_discrete_parts(data):
    spec = logs_at("./rllib/recsim/output-2022-03-14_13-16-05_worker-2_239.json").spec
    assert spec.actions.kind == "discrete"
    assert (18, 13) in spec.actions.labels
    assert [(feature.name, feature.shape) for feature in spec.features] == [("obs", (472,))]


def test_each_agent_has_its_own_episodes(data):
    name = "peer-written/rllib-json-multi-agent"
    episodes = logs_at(name).load()
    for agent in EXPECTED[name]["agents"].values():
        own = episodes.agent == str(agent["agent_index"])
        assert episodes.lengths[own].tolist() == agent["episode_lengths"]
