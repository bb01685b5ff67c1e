"""RLlib's BC on the CartPole log, from a cold start until its policy scores the mark and is saved.

Usage: rllib_cold.py LOG OUT MARK. The time spent on scoring is reported, so that it can be left out.
"""

import json
import logging
import sys
import time

import gymnasium as gym
import numpy as np
import ray
import torch
from ray.rllib.algorithms.bc import BCConfig


def score(module):
    environments = gym.make_vec("CartPole-v1", 20)
    seen, _ = environments.reset(seed=1000)
    total, running = np.zeros(20), np.ones(20, bool)
    while running.any():
        logits = module.forward_inference({"obs": torch.as_tensor(seen)})["action_dist_inputs"]
        seen, reward, terminated, truncated, _ = environments.step(logits.argmax(-1).numpy())
        total += reward * running
        running &= ~(terminated | truncated)
    return float(total.mean())


def main(log, out, mark):
    ray.init(num_cpus=8, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    game = gym.make("CartPole-v1")
    algorithm = (
        BCConfig()
        .environment(observation_space=game.observation_space, action_space=game.action_space)
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=1024, lr=1e-3)
        .offline_data(
            input_=[log],
            materialize_data=True,
            materialize_mapped_data=True,
            dataset_num_iters_per_learner=25,
        )
        .build_algo()
    )
    scoring = 0.0
    for _ in range(100):
        algorithm.train()
        began = time.perf_counter()
        mean_return = score(algorithm.learner_group._learner.module["default_policy"])
        scoring += time.perf_counter() - began
        if mean_return >= mark:
            break
    algorithm.save_to_path(out)
    print(json.dumps({"mean_return": mean_return, "scoring": scoring}), flush=True)
    ray.shutdown()


main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
