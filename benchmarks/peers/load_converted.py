"""Load converted logs with Minari and with RLlib, and print sums of what each found."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import minari
import numpy as np
import ray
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


root = Path(sys.argv[1])
ray.init(num_cpus=2, include_dashboard=False, log_to_driver=False)
found = {
    library: {folder.name: load(folder) for folder in (root / library.lower()).iterdir()}
    for library, load in (("Minari", with_minari), ("RLlib", with_rllib))
}
ray.shutdown()
print(json.dumps(found))
