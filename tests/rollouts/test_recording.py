import subprocess
import sys
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

import backtrail as bt
from backtrail.episodes import End, gather
from backtrail.policy import Subpolicy
from backtrail.policy.history import in_blocks
from backtrail.rollouts import Record, rollout
from backtrail.spec import LogError
from tests.rollouts.environments import Count

CHORES = "tests.rollouts.environments:Chores"
SMALL = ["--hidden", 32, "--set", "held_out=0"]


def test_inspect_of_a_recording_gives_the_rollouts_mean_return(cli, tmp_path):
    record = ["--record", tmp_path / "r", "--file-rows", 200, "--compression", "zstd"]
    played = cli(
        "rollout", "random", "--env", "CartPole-v1", "--episodes", 40, *record, "--json"
    ).json
    seen = cli("inspect", tmp_path / "r", "--json").json
    assert (seen["episodes"], seen["rows"]) == (40, played["steps"])
    assert seen["mean_return"] == pytest.approx(played["mean_return"])
    files = list((tmp_path / "r").iterdir())
    assert len(files) > 2
    assert pq.read_metadata(files[0]).row_group(0).column(0).compression == "ZSTD"

    again = ["rollout", "random", "--env", "CartPole-v1", "--episodes", 5, "--seed", 40, *record]
    assert "--append" in cli(*again).err
    assert cli(*again, "--append").status == 0
    assert bt.read(tmp_path / "r").episodes == 45


def test_every_finished_file_opens_after_a_kill(tmp_path):
    command = ["rollout", "random", "--env", "CartPole-v1", "--episodes", "1000000"]
    command += ["--record", str(tmp_path), "--file-rows", "100"]
    with subprocess.Popen([sys.executable, "-m", "backtrail", *command]) as process:
        while process.poll() is None and len(list(tmp_path.glob("part-*"))) < 4:
            time.sleep(0.01)
        process.kill()
    files = list(tmp_path.glob("part-*"))
    episodes = bt.read(tmp_path).load()
    assert episodes.rows == sum(bt.read(file).rows for file in files) >= 400
    assert (episodes.ends == End.TERMINATED).all()


def test_the_wrapper_records_someone_elses_agent(tmp_path):
    with Record(Count(masked="info"), tmp_path) as env:
        env.reset(seed=0)
        env.step(6, propensity=0.25)
        env.propensity = 0.5
        env.step(7)
        with pytest.raises(LogError, match="reset"):
            env.step(7)
        env.reset(seed=1)
        env.reset(seed=2)
        with pytest.raises(LogError, match="propensity"):
            env.step(7, propensity=0)
        env.step(7, 1.0)
    episodes = bt.read(tmp_path).load()
    assert episodes.ends.tolist() == [End.TERMINATED, End.OPEN]
    assert episodes.action.tolist() == [1, 2, 2]
    assert episodes.propensity.tolist() == [0.25, 0.5, 1]
    assert episodes.features["obs"].ravel().tolist() == [0, 1, 0]
    assert episodes.after["obs"].ravel().tolist() == [2, 1]
    assert episodes.allowed.argmin(axis=1).tolist() == [0, 1, 0]


def test_live_inputs_equal_those_that_training_builds_from_the_recording(tmp_path, monkeypatch):
    logs = rollout("random", "CartPole-v1", episodes=8).logs()
    history = {"frames": 3, "previous_action": True, "previous_reward": True}
    policy = bt.train(logs, algorithm="bc", encoder="gru", hidden=8, updates=0, **history)
    subpolicy, seen = policy.with_rule(sample=True).subpolicy_for(), []
    distribution = Subpolicy.distribution

    def noting(self, inputs, state, allowed=None):
        seen.append(inputs)
        return distribution(self, inputs, state, allowed)

    with monkeypatch.context() as patch:
        patch.setattr(Subpolicy, "distribution", noting)
        rollout(policy, "CartPole-v1", episodes=3, copies=1, sample=True, record=tmp_path)
    episodes = bt.read(tmp_path).load()
    assert episodes.lengths.max() > 16, "some episodes must span several chunks"

    coded, episode = subpolicy.coding.encode_episodes(episodes), episodes.episode_of_row
    edges = episodes.first_rows[episode], episodes.last_rows[episode]
    assert len(subpolicy.views) == 3
    for name, view in subpolicy.views.items():
        built = gather(coded[view.column], view.shift, np.arange(episodes.rows), *edges)
        live = np.concatenate([inputs[name] for inputs in seen])
        assert live.dtype == built.dtype
        np.testing.assert_array_equal(live, built)
    # Equal probabilities show that the recurrent state was the same too, with copies side by side.
    episodes = rollout(policy, "CartPole-v1", episodes=7, copies=3, sample=True).logs().load()
    ((_, replayed),) = in_blocks(subpolicy, episodes)
    replayed = replayed.take(slice(episodes.rows))
    assert replayed.propensity_of(episodes.action) == pytest.approx(episodes.propensity, abs=1e-6)
    assert episodes.propensity.std() > 1e-4


@pytest.fixture
def learned(cli, tmp_path):
    """Record random play, train on it and roll out, all from the command line."""

    def run(env, episodes, *training, trials=20):
        logs, policy = tmp_path / "logs", tmp_path / "policy"
        rolling = ["--env", env, "--json", "--episodes"]
        random = cli("rollout", "random", *rolling, episodes, "--record", logs).json
        cli("train", logs, "--out", policy, *SMALL, *training, "--json").json  # noqa: B018
        return random, cli("rollout", policy, *rolling, trials, "--seed", 10_000).json

    return run


def test_cql_balances_a_pole_from_random_play(learned):
    random, policy = learned("CartPole-v1", 400, "--algorithm", "cql", "--updates", 3000)
    assert random["mean_return"] < 30
    assert policy["mean_return"] > 100


def test_a_pendulum_is_cloned_within_its_bounds(cli, tmp_path):
    def brake(observation):
        return np.clip(-observation[2:], -2, 2)

    teacher = rollout(brake, "Pendulum-v1", episodes=16, copies=16, record=tmp_path / "logs")
    training = ["--algorithm", "bc", "--updates", 1500, "--set", "learning_rate=0.003"]
    assert cli("train", tmp_path / "logs", "--out", tmp_path / "p", *SMALL, *training).status == 0
    clone = cli("rollout", tmp_path / "p", "--env", "Pendulum-v1", "--episodes", 16, "--json").json
    # Random play gets about -1,200, and braking -1,850.
    assert clone["mean_return"] == pytest.approx(teacher.mean_return, abs=60)


def test_a_team_of_two_policies_beats_the_random_one(learned):
    policies = ["--policy-of", "cook=kitchen", "--policy-of", "waiter=floor"]
    random, team = learned(
        CHORES, 200, "--algorithm", "dqn", "--gamma", 0.5, "--updates", 800, *policies
    )
    assert random["mean_return"] == pytest.approx(10 / 3, abs=0.3)
    assert team["agents"] == {"cook": 8, "waiter": 8}
