"""Fits a single-decision peer on one table, and writes its actions for another.

Each line of its input is a job in JSON (see `main`), and is answered by one line.
"""

import json
import sys
import time

import numpy as np
import pandas as pd


def lightgbm(x, action, reward, new, seed):
    """A T-learner with the library's defaults."""
    from lightgbm import LGBMRegressor

    began, values = time.process_time(), []
    for label in range(action.max() + 1):
        model = LGBMRegressor(random_state=seed, verbose=-1, n_jobs=1)
        values.append(model.fit(x[action == label], reward[action == label]).predict(new))
    return np.argmax(values, axis=0), {"cpu_seconds": time.process_time() - began}


def quick_forest(x, action, reward, new, seed):
    """With boosted nuisance models. Choosing its own takes minutes on many continuous features."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    small = {"n_estimators": 60, "num_leaves": 8, "verbose": -1, "n_jobs": 1}
    models = {
        "model_regression": LGBMRegressor(**small),
        "model_propensity": LGBMClassifier(**small),
    }
    return forest(x, action, reward, new, seed, **models)


def forest(x, action, reward, new, seed, **models):
    """`DRPolicyForest`, otherwise with its defaults."""
    from econml.policy import DRPolicyForest

    began, processor = time.perf_counter(), time.process_time()
    model = DRPolicyForest(random_state=seed, **models).fit(reward, action, X=x)
    taken = {"seconds": time.perf_counter() - began, "cpu_seconds": time.process_time() - processor}
    return model.predict(new), taken


def main(job):
    log, new = pd.read_parquet(job["log"]), pd.read_parquet(job["new"])
    both = pd.get_dummies(pd.concat([log[new.columns], new]), dtype=float)
    both = both.fillna(both.iloc[: len(log)].mean()).to_numpy(float)
    labels, action = np.unique(log["action"], return_inverse=True)
    fit = {"lightgbm": lightgbm, "forest": forest, "quick forest": quick_forest}[job["peer"]]
    reward = log["reward"].to_numpy(float)
    chosen, taken = fit(both[: len(log)], action, reward, both[len(log) :], job["seed"])
    return {"actions": labels[chosen].tolist(), **taken}


for line in sys.stdin:
    print(json.dumps(main(json.loads(line))), flush=True)
