"""RLlib's offline pipeline on a Parquet log of CartPole's shape, with prepared batches cached.

rllib_offline.py batches LOG SECONDS
rllib_offline.py train LOG SECONDS      (BC on two learners)
"""

import json
import logging
import sys
import time

import gymnasium as gym
import numpy as np
import ray
from ray.rllib.algorithms.bc import BCConfig

BATCH = 1024


def build(log, learners, updates_per_call):
    # Logical CPUs, so that learners and the actors that prepare batches all find a place.
    ray.init(num_cpus=8, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    return (
        BCConfig()
        .environment(
            observation_space=gym.spaces.Box(-np.inf, np.inf, (4,), np.float32),
            action_space=gym.spaces.Discrete(2),
        )
        .env_runners(num_env_runners=0)
        .learners(num_learners=learners)
        .training(train_batch_size_per_learner=BATCH // max(learners, 1))
        .rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"})
        .offline_data(
            input_=[log],
            materialize_data=True,
            materialize_mapped_data=True,
            dataset_num_iters_per_learner=updates_per_call,
        )
        .build_algo()
    )


def rate(step, seconds, started):
    """Rows per second once `step` has run a first time, and the seconds until it had."""
    step()
    rows, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        rows += step()
    return {"rows_per_second": rows / (time.perf_counter() - start), "set_up": start - started}


def batches(log, seconds):
    started = time.perf_counter()
    data = build(log, learners=0, updates_per_call=1).offline_data
    return rate(lambda: data.sample(BATCH, num_shards=0).env_steps(), seconds, started)


def train(log, seconds):
    started = time.perf_counter()
    algorithm = build(log, learners=2, updates_per_call=100)

    def step():
        learned = algorithm.train()["learners"]["default_policy"]
        return float(learned["num_module_steps_trained"])

    return rate(step, seconds, started)


if __name__ == "__main__":
    task, log, seconds = sys.argv[1:]
    print(json.dumps({"batches": batches, "train": train}[task](log, float(seconds))), flush=True)
    ray.shutdown()
