"""The time of d3rlpy's `predict` on one row, at its best number of threads."""

import json
import os
import sys
import timeit

import d3rlpy
import numpy as np
import torch

size, calls, *hidden = map(int, sys.argv[1:])
observations = np.random.default_rng(0).normal(size=(300, size)).astype(np.float32)
steps = np.arange(len(observations))
dataset = d3rlpy.dataset.MDPDataset(observations, steps % 3, steps % 2.0, steps % 10 == 9)
algorithm = d3rlpy.algos.DQNConfig(
    encoder_factory=d3rlpy.models.VectorEncoderFactory(hidden)
).create()
algorithm.build_with_dataset(dataset)

row, seconds = observations[:1], []
for threads in {1, os.cpu_count()}:
    torch.set_num_threads(threads)
    algorithm.predict(row)
    seconds += timeit.repeat(lambda: algorithm.predict(row), number=calls, repeat=7)
print(json.dumps({"microseconds": 1e6 * min(seconds) / calls}))
