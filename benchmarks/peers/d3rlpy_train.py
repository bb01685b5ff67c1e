"""Trains d3rlpy on arrays saved by `benchmarks.arrays`, and measures its speed or its policy.

Usage: d3rlpy_train.py JOB, where JOB is a JSON object; see `main`.
"""

import json
import sys
import time

import d3rlpy
import gymnasium
import numpy as np
import torch

algos = d3rlpy.algos
DISCRETE = {
    "bc": algos.DiscreteBCConfig,
    "cql": algos.DiscreteCQLConfig,
    "bcq": algos.DiscreteBCQConfig,
}
CONTINUOUS = {
    "bc": algos.BCConfig,
    "cql": algos.CQLConfig,
    "iql": algos.IQLConfig,
    "td3bc": algos.TD3PlusBCConfig,
    "rebrac": algos.ReBRACConfig,
}


def build(job, dataset, discrete):
    config = (DISCRETE if discrete else CONTINUOUS)[job["algorithm"]]
    settings = {"batch_size": 256, **job.get("settings", {})}
    if job.get("hidden"):
        factory = d3rlpy.models.VectorEncoderFactory(job["hidden"])
        names = [name for name in config.__dataclass_fields__ if name.endswith("encoder_factory")]
        settings |= dict.fromkeys(names, factory)
    if job.get("scale"):
        settings["observation_scaler"] = d3rlpy.preprocessing.StandardObservationScaler()
        if not discrete:
            settings["action_scaler"] = d3rlpy.preprocessing.MinMaxActionScaler()
    return config(**settings).create(device="cpu:0")


def fit(learner, dataset, updates):
    learner.fit(
        dataset,
        n_steps=updates,
        n_steps_per_epoch=updates,
        show_progress=False,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    )


def mean_return(learner, job):
    """Episode i starts from seed + i, as in `backtrail rollout`."""
    environments = [gymnasium.make(job["env"]) for _ in range(job["episodes"])]
    seen = np.stack([e.reset(seed=job["start_seed"] + i)[0] for i, e in enumerate(environments)])
    running, total = set(range(len(environments))), 0.0
    while running:
        actions = learner.predict(seen) * job.get("action_factor", 1)
        for i in sorted(running):
            seen[i], reward, terminated, truncated, _ = environments[i].step(actions[i])
            total += float(reward)
            if terminated or truncated:
                running.remove(i)
    return total / len(environments)


def main(job):
    d3rlpy.seed(job.get("seed", 0))
    arrays = dict(np.load(job["arrays"]))
    discrete = arrays["actions"].dtype.kind == "i"
    space = d3rlpy.ActionSpace.DISCRETE if discrete else d3rlpy.ActionSpace.CONTINUOUS
    dataset = d3rlpy.dataset.MDPDataset(**arrays, action_space=space)
    learner = build(job, dataset, discrete)
    timings = []
    for threads in np.atleast_1d(job["threads"]):
        torch.set_num_threads(int(threads))
        if job.get("warm_up"):
            fit(learner, dataset, job["warm_up"])
        began, processor = time.perf_counter(), time.process_time()
        fit(learner, dataset, job["updates"])
        timings.append((time.perf_counter() - began, time.process_time() - processor))
    result = dict(zip(["seconds", "cpu_seconds"], min(timings), strict=True))
    if "save" in job:
        learner.save(job["save"])
    if "export" in job:
        learner.save_policy(job["export"])
    if "env" in job:
        result["mean_return"] = mean_return(learner, job)
    print(json.dumps(result))


main(json.loads(sys.argv[1]))
