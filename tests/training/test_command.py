import pyarrow.csv
import pytest

import backtrail as bt
from tests.training.logs import delayed_reward


@pytest.fixture
def train(cli, tmp_path):
    pyarrow.csv.write_csv(delayed_reward(episodes=200), tmp_path / "log.csv")

    def run(*flags, out="policy"):
        return cli(
            "train",
            tmp_path / "log.csv",
            "--algorithm",
            "cql",
            "--hidden",
            8,
            "--out",
            tmp_path / out,
            *flags,
        )

    return run


def test_train_reports_its_model_its_losses_and_its_result(train, tmp_path):
    done = train("--updates", 30, "--log-every", 10, "--explore", 0.2, "--json")
    assert (
        done.json.items()
        >= {"policy": str(tmp_path / "policy"), "algorithm": "cql", "updates": 30}.items()
    )
    assert done.json["rows"] == len(delayed_reward(episodes=200))
    # Four codes embedded in 8 numbers, a layer of 8, and 2 actions.
    assert f"{4 * 8 + (8 * 8 + 8) + (8 * 2 + 2)} parameters act" in done.err
    assert "30/30 updates, loss" in done.err
    assert "held out loss" in done.err
    policy = bt.load(tmp_path / "policy")
    assert policy.training["curves"]["step"] == [10, 20, 30]
    assert policy.subpolicy_for().explore == 0.2
    [events] = (tmp_path / "policy").rglob("events.out.tfevents*")
    assert events.read_bytes().count(b"held_out_loss") == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "policy"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--algorithm", "cqll"], "Did you mean 'cql'"),
        (["--algorithm", "td3"], "These fit it: bc, marwil, dqn, cql, bcq, iql"),
        (["--set", "conservatsm=1"], "Did you mean 'conservatism'"),
        (["--set", "conservatism=-1"], "conservatism cannot be '-1'"),
        (["--gamma", "2"], "gamma cannot be '2'"),
        (["--encoder", "gruu"], "Did you mean 'gru'"),
        (["--reward", "rewad"], "Did you mean 'reward'"),
        (["--from", "nowhere"], "nowhere"),
    ],
)
def test_bad_usage_is_explained_and_leaves_nothing(train, flags, message, tmp_path):
    done = train(*flags)
    assert done.status == 2
    assert message in done.err
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


@pytest.mark.parametrize("folder", ["policy", "policy.training"])
def test_a_folder_of_other_files_is_left_alone(train, folder, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "notes.txt").write_text("mine")
    assert train("--updates", 1).status == 2
    assert [path.name for path in (tmp_path / folder).iterdir()] == ["notes.txt"]


def test_train_warns_of_a_feature_that_gives_the_reward_away(cli, tmp_path):
    rows = [f"{i % 7 * 2},{'ab'[i % 2]},{i % 7}" for i in range(60)]
    (tmp_path / "log.csv").write_text("\n".join(["invoiced,action,reward", *rows]))
    done = cli(
        "train", tmp_path / "log.csv", "--algorithm", "bc", "--updates", 0, "--out", tmp_path / "p"
    )
    assert "warning: The feature 'invoiced'" in done.err


@pytest.mark.parametrize(
    ("log", "env", "mark"),
    [
        ("cartpole-v1_large", ["CartPole-v1"], 400),
        ("pendulum-v1_enormous", ["Pendulum-v1", "--rescale"], -200),
    ],
)
def test_a_clone_of_an_rllib_log_plays_well(data, cli, tmp_path, log, env, mark):
    cli("train", data / "rllib/parquet" / log, "--algorithm", "bc", "--out", tmp_path / "p")
    played = cli("rollout", tmp_path / "p", "--env", *env, "--episodes", 50, "--json")
    assert played.json["mean_return"] >= mark
