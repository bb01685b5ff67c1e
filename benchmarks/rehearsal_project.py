"""A two-armed trial as a whole project, whose live policy decides each day.

As a script it prints the runs of first promotions. The release can run it too, so it imports little.
"""

import json
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import backtrail as bt

START = datetime(2024, 1, 1)
CONFIG = f"""
[logs]
path = "logs"
time = "time"
[schedule]
start = {START.isoformat()}
keep = 2
"""
CONSTANT = '[training]\nalgorithm = "constant"\n[promotion]\nrollback = true'
NETWORK = """[training]
algorithm = "dqn"
updates = 300
hidden = [8]
set = {held_out = 0}"""


@dataclass(frozen=True)
class Trial:
    effects: Sequence[float]
    """What `push` adds to the reward, on each day."""
    users: int = 4000
    conversion: float | None = None
    """The chance of a reward of 1. Without it, noise is standard normal."""
    seed: int = 0

    @property
    def error(self) -> float:
        """Of one day's estimate of a policy's gain over a coin."""
        return 0.9 / self.users**0.5

    def day(self, period: int, chance: float) -> tuple[np.ndarray, np.ndarray]:
        """Who got `push`, which each had this chance of, and the rewards."""
        rng, effect = np.random.default_rng([self.seed, period]), self.effects[period - 1]
        pushed = rng.random(self.users) < chance
        if self.conversion is None:
            return pushed, effect * pushed + rng.normal(size=self.users)
        return pushed, 1.0 * (rng.random(self.users) < self.conversion + effect * pushed)


def deliver(project: bt.Project, trial: Trial, period: int) -> None:
    chance = 0.5
    if project.current:
        chance = bt.load(project.current).act({"x": 0.5}, probabilities=True)["p_push"]
    pushed, reward = trial.day(period, chance)
    rows = {
        "time": np.datetime64(START + timedelta(days=period - 1), "s") + np.arange(trial.users),
        "x": np.random.default_rng([trial.seed, period, 1]).random(trial.users),
        "action": np.where(pushed, "push", "wait"),
        "reward": reward,
        "propensity": np.where(pushed, chance, 1 - chance),
    }
    pq.write_table(pa.table(rows), project.path / "logs" / f"{period}.parquet")


def open_project(folder: Path, training: str = CONSTANT) -> bt.Project:
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    (folder / "backtrail.toml").write_text(CONFIG + training)
    return bt.Project(folder)


def run_day(project: bt.Project, trial: Trial, period: int) -> list[dict]:
    deliver(project, trial, period)
    return project.run(START + timedelta(days=period))["runs"]


def whole_project(trial: Trial, until_promoted: bool = False, training: str = CONSTANT) -> dict:
    found = {"bounds": [], "promoted": None, "rolled_back": None}
    with tempfile.TemporaryDirectory() as folder:
        project = open_project(Path(folder), training)
        for period in range(1, len(trial.effects) + 1):
            runs = run_day(project, trial, period)
            found["bounds"].append(runs[-1].get("lower_bound"))
            for event in ("promoted", "rolled_back"):
                if found[event] is None and any(run[event] for run in runs):
                    found[event] = period
            if until_promoted and found["promoted"]:
                break
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    effect, projects, days = float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    trials = [Trial([effect] * days, seed=seed) for seed in range(projects)]
    first_runs = [whole_project(trial, True, NETWORK)["promoted"] or days + 1 for trial in trials]
    print(json.dumps({"runs": first_runs}))
