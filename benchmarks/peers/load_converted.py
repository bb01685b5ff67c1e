"""Load, list, clone and play converted logs with Minari and RLlib, and print what each found."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gymnasium
import minari
import numpy as np
import ray
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.offline.offline_prelearner import OfflinePreLearner


def add(sums, observations, actions, rewards, terminated, truncated):
    if isinstance(observations, dict):
        observations = observations["balance"]
    first = np.reshape(observations, (len(rewards) + 1, -1))[:, 0].astype(float)
    sums.update(
        {
            "steps": len(rewards),
            "terminated": int(terminated),
            "truncated": int(truncated),
            "rewards": float(np.sum(rewards)),
            "actions": float(np.sum(actions, dtype=float)),
            "observations": float(first[:-1].sum()),
            "next observations": float(first[1:].sum()),
        }
    )


def with_minari(folder):
    os.environ["MINARI_DATASETS_PATH"] = str(folder.parent)
    dataset, sums = minari.load_dataset(folder.name), Counter()
    for episode in dataset.iterate_episodes():
        assert dataset.action_space.contains(episode.actions[0])
        ends = episode.terminations[-1], episode.truncations[-1]
        add(sums, episode.observations, episode.actions, episode.rewards, *ends)
    assert sums["steps"] == dataset.total_steps
    return sums


def with_rllib(folder):
    """Through RLlib's own reader, and its own conversion of rows to episodes."""
    config = BCConfig().offline_data(input_=str(folder), dataset_num_iters_per_learner=1)
    rows, sums = OfflineData(config).data, Counter()
    # Its constructor builds a network, which this step does not use.
    converter = OfflinePreLearner.__new__(OfflinePreLearner)
    converter.config = config
    converter.observation_space = converter.action_space = None
    for batch in rows.iter_batches():
        for episode in converter._map_to_episodes(batch)["episodes"]:
            steps = episode.get_observations(), episode.get_actions(), episode.get_rewards()
            add(sums, *steps, episode.is_terminated, episode.is_truncated)
    return sums


def listed_by_minari(folder):
    command = [Path(sys.executable).with_name("minari"), "list", "local"]
    environment = os.environ | {"MINARI_DATASETS_PATH": str(folder), "COLUMNS": "200"}
    table = subprocess.check_output(command, env=environment, text=True)
    return sorted(path.name for path in folder.iterdir() if path.name in table)


class Echo(gymnasium.Env):
    """One step, whose reward is the action that the environment received."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, config):
        self.action_space = config["actions"]

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(np.ravel(action)[0]), True, False, {}


def played_by_rllib(folder, actions):
    """The action that a clone of the log takes at the observation 1."""
    config = (
        BCConfig()
        .environment(Echo, env_config={"actions": actions})
        .offline_data(input_=str(folder), dataset_num_iters_per_learner=200)
        .offline_data(map_batches_kwargs={"concurrency": 1})
        .training(train_batch_size_per_learner=64, lr=0.003)
        .rl_module(model_config={"fcnet_hiddens": [16]})
        .evaluation(evaluation_interval=1, evaluation_duration=1)
        .evaluation(evaluation_config={"explore": False})
        .debugging(seed=0)
    )
    algorithm = config.build_algo()
    played = algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"]
    algorithm.stop()
    return float(played)


root = Path(sys.argv[1])
ray.init(num_cpus=4, include_dashboard=False, log_to_driver=False)
found = {
    library: {folder.name: load(folder) for folder in (root / library.lower()).iterdir()}
    for library, load in (("Minari", with_minari), ("RLlib", with_rllib))
}
played = {
    "dose": played_by_rllib(root / "dose", spaces.Box(10, 50, (1,))),
    "label": played_by_rllib(root / "label", spaces.Discrete(3)),
}
ray.shutdown()
print(json.dumps({"loaded": found, "listed": listed_by_minari(root / "minari"), "played": played}))
