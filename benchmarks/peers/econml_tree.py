"""Fits EconML's `DRPolicyTree` on one table, and writes its actions for another.

Usage: econml_tree.py LOG NEW DEPTH SEED, with two Parquet files.
"""

import json
import sys

import numpy as np
import pandas as pd
from econml.policy import DRPolicyTree

log, new = map(pd.read_parquet, sys.argv[1:3])
depth, seed = map(int, sys.argv[3:5])
both = pd.get_dummies(pd.concat([log[new.columns], new]), dtype=float)
both = both.fillna(both.iloc[: len(log)].mean()).to_numpy(float)
labels, action = np.unique(log["action"], return_inverse=True)
tree = DRPolicyTree(max_depth=depth, random_state=seed)
tree.fit(log["reward"].to_numpy(float), action, X=both[: len(log)])
print(json.dumps({"actions": labels[tree.predict(both[len(log) :])].tolist()}))
