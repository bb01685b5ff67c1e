"""Trains d3rlpy's discrete CQL on a table of episodes, and writes its actions for another table.

Each line of its input is a job in JSON (see `main`), and is answered by one line.
"""

import json
import sys
import time

import d3rlpy
import numpy as np
import pyarrow.parquet
import torch

UPDATES = 3000


def columns(path):
    table = pyarrow.parquet.read_table(path)
    return {name: table[name].to_numpy() for name in table.column_names}


def matrix(table, names, log):
    parts = [
        table[name][:, None] == np.unique(log[name]) if log[name].dtype == object else table[name]
        for name in names
    ]
    return np.column_stack(parts).astype(np.float32)


def main(job):
    d3rlpy.seed(job["seed"])
    torch.set_num_threads(1)
    log, new = columns(job["log"]), columns(job["new"])
    labels, action = np.unique(log["action"], return_inverse=True)
    is_last = np.append(np.diff(log["episode"]) != 0, True)
    dataset = d3rlpy.dataset.MDPDataset(
        matrix(log, new, log),
        action,
        log["reward"].astype(np.float32),
        terminals=log["terminated"],
        timeouts=is_last & ~log["terminated"],
        action_space=d3rlpy.ActionSpace.DISCRETE,
    )
    # Its defaults are for Atari: so few updates would not carry values back along an episode.
    learner = d3rlpy.algos.DiscreteCQLConfig(
        gamma=job["gamma"],
        batch_size=256,
        learning_rate=1e-3,
        target_update_interval=100,
        alpha=0.1,
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        encoder_factory=d3rlpy.models.VectorEncoderFactory([64, 64]),
    ).create(device="cpu:0")
    began = time.process_time()
    learner.fit(
        dataset,
        n_steps=UPDATES,
        n_steps_per_epoch=UPDATES,
        show_progress=False,
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    )
    actions = labels[learner.predict(matrix(new, new, log))].tolist()
    return {"actions": actions, "cpu_seconds": time.process_time() - began}


for line in sys.stdin:
    print(json.dumps(main(json.loads(line))), flush=True)
