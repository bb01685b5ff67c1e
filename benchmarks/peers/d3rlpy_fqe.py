"""d3rlpy's fitted Q evaluation of a fixed greedy policy, on logs saved as arrays.

Usage: d3rlpy_fqe.py LOG.npz UPDATES. The first feature is the level, which decides the action.
"""

import json
import sys

import d3rlpy
import numpy as np
import torch

torch.set_num_threads(1)
log, updates = np.load(sys.argv[1]), int(sys.argv[2])
d3rlpy.seed(0)
dataset = d3rlpy.dataset.MDPDataset(
    log["observations"],
    log["actions"],
    log["rewards"],
    log["terminals"],
    log["timeouts"],
    action_space=d3rlpy.ActionSpace.DISCRETE,
    action_size=3,
)

# FQE takes one of d3rlpy's own algorithms, and asks it only for its best action.
policy = d3rlpy.algos.DiscreteBCConfig().create(device="cpu:0")
policy.build_with_dataset(dataset)
table = torch.as_tensor(log["policy"])
policy.impl.predict_best_action = lambda x: table[x[:, 0].long()]

fqe = d3rlpy.ope.DiscreteFQE(policy, d3rlpy.ope.FQEConfig(gamma=float(log["gamma"])), "cpu:0")
fqe.fit(
    dataset,
    n_steps=updates,
    n_steps_per_epoch=updates,
    logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    show_progress=False,
)
starts = log["observations"][log["starts"]]
values = fqe.predict_value(starts, log["policy"][starts[:, 0].astype(int)])
print(json.dumps({"estimate": float(values.mean())}))
