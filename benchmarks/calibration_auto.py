"""Is the verdict of `train` right as often as it says, and how often does it find a weak effect?

The release's `auto` runs on the first of the same logs, through `--release`.
"""

import argparse
import json
import warnings
from functools import partial

import numpy as np
from scipy.stats import binomtest

import backtrail as bt

FIRST_SEED, BATCH, NEW_USERS = 5000, 10, 20_000
"""`auto` was developed on other seeds."""
FEATURES = 6


def lift(x: np.ndarray) -> np.ndarray:
    """Of action b, per unit of effect."""
    return 0.5 + x[..., 0]


def simulate(users: int, steps: int, effect: float, is_rare: bool, seed: int) -> dict:
    """No action changes a later state, so a policy's true gain is a mean over new users."""
    rng, rows = np.random.default_rng(seed), users * steps
    x, is_b = rng.normal(size=(rows, FEATURES)), rng.random(rows) < 0.5
    gain = effect * is_b * lift(x)
    if is_rare:
        reward = 1.0 * (rng.random(rows) < 0.05 * (1 + 0.6 * np.tanh(x[:, 1])) + gain)
    else:
        reward = np.sin(x[:, 1]) + 0.5 * x[:, 2] + gain + rng.normal(size=rows)
    log = {"episode": np.arange(rows) // steps, "action": np.where(is_b, "b", "a")}
    return columns(x) | log | {"reward": reward, "propensity": np.full(rows, 0.5)}


def columns(x: np.ndarray) -> dict:
    return {f"x{place}": column for place, column in enumerate(x.T)}


# Users, steps, effect, and whether the outcome is a rare 0 or 1.
PROCESSES = {
    "no effect, 60 users": (60, 1, 0.0, False),
    "no effect, 1,000 users": (1000, 1, 0.0, False),
    "no effect, rare outcome": (2000, 1, 0.0, True),
    "no effect, 3 steps": (300, 3, 0.0, False),
    "weak effect": (2000, 1, 0.15, False),
    "medium effect": (2000, 1, 0.25, False),
}
BESIDE_RELEASE = ("weak effect",)


def run(name: str, seed: int) -> dict:
    _, steps, effect, _ = PROCESSES[name]
    with warnings.catch_warnings(action="ignore", category=bt.BacktrailWarning):
        policy = bt.train(simulate(*PROCESSES[name], seed), gamma=1)
    x = np.random.default_rng(0).normal(size=(NEW_USERS, FEATURES))

    def true_gain(fit: bt.Policy) -> float:
        if not effect:
            return 0.0
        chance = fit.act(columns(x), probabilities=True)["p_b"]
        return float(steps * effect * np.mean((chance - 0.5) * lift(x)))

    result, stages = policy.training["evaluation"], getattr(policy, "stages", ()) or [policy]
    return {
        "verdict": result["verdict"],
        "difference": result["difference"],
        "saved": true_gain(policy),
        "stages": np.mean([true_gain(stage) for stage in stages]),
    }


def runs(name: str, first: int) -> list[dict]:
    return [run(name, seed) for seed in range(first, first + BATCH)]


def holds(found: dict, truth: str) -> bool:
    interval = found["difference"]
    return interval["low"] is None or interval["low"] <= found[truth] <= interval["high"]


def row(title: str, found: list[dict]) -> list:
    better = sum(each["verdict"] == "better" for each in found)
    excess = binomtest(better, len(found), 0.025, alternative="greater").pvalue
    return [
        title,
        len(found),
        f"{better / len(found):.1%}" + (f" (p = {excess:.2f})" if "no effect" in title else ""),
        *(f"{np.mean([holds(each, key) for each in found]):.0%}" for key in ("stages", "saved")),
        *(f"{np.mean([each[key] for each in found]):.4f}" for key in ("stages", "saved")),
        f"{np.mean([each['saved'] >= each['stages'] for each in found]):.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=100, help="per process, in tens")
    parser.add_argument("--release-logs", type=int, default=30, help="likewise, for the release")
    parser.add_argument("--release", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.release:
        print(json.dumps({"runs": runs(arguments.release[0], int(arguments.release[1]))}))
        return
    # Not at the top, since the release cannot import it.
    from benchmarks.harness import RELEASE, Results, print_table, release_python, run_json

    def in_release(name: str, first: int) -> list[dict]:
        return run_json([release_python(), __file__, "--release", name, first])["runs"]

    def measured(results: Results, work: object, name: str, logs: int) -> list[dict]:
        firsts = range(FIRST_SEED, FIRST_SEED + logs, BATCH)
        batches = [results.measure(f"{name}/{n}", partial(work, name, n)) for n in firsts]
        return [each for batch in batches for each in batch]

    ours, theirs, rows = Results("calibration_auto"), Results(f"calibration_auto {RELEASE}"), []
    for name in PROCESSES:
        if arguments.logs:
            rows.append(row(name, measured(ours, runs, name, arguments.logs)))
        if name in BESIDE_RELEASE and arguments.release_logs:
            found = measured(theirs, in_release, name, arguments.release_logs)
            rows.append(row(f"{name}, {RELEASE}", found))
    header = ["Process", "Logs", "`better`", "Holds the stages' gain", "Holds the saved policy's"]
    print_table([*header, "Stages' gain", "Saved policy's", "Refit no worse"], rows)


if __name__ == "__main__":
    main()
