"""The default policy's gain over the logger, beside that of peers, on logs of many kinds."""

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

import backtrail as bt
from backtrail.cluster.session import OneMachine
from backtrail.jobs.learning import learn
from backtrail.spec import TrainOptions
from benchmarks.harness import ROOT, Results, peer_python, print_table
from benchmarks.quality import catalogues, episodes, real, single
from benchmarks.quality.task import Task

OURS = "backtrail"
TRIALS = {"Hillstrom visits", "ACTG 175 cd420", "STAR", "ACTG 175 free of events"}
DEVELOPED_ON = {
    "Hillstrom visits": real.hillstrom,
    "ACTG 175 cd420": real.actg,
    "STAR": real.star,
    "digits": partial(real.bundled, "digits"),
    "breast cancer": partial(real.bundled, "breast_cancer"),
    **single.BANDITS,
    "shop": episodes.shop,
    "machine": episodes.machine,
    "ICU-Sepsis": episodes.sepsis,
}
MADE_LATER = {
    "ACTG 175 free of events": partial(real.actg, outcome="cens", sign=-1),
    "occupations": partial(real.survey, "fair"),
    "parties": partial(real.survey, "anes96"),
    **single.LATER_BANDITS,
    "stockroom": episodes.stockroom,
}
"""Made after the method was fixed."""


def ours(task: Task, seed: int) -> dict:
    """The policy that `train` saves, without the stages that only its verdict needs."""
    began, options = time.process_time(), TrainOptions(gamma=task.gamma, seed=seed)
    with warnings.catch_warnings(action="ignore", category=bt.BacktrailWarning):
        policy = learn(bt.read(task.log), options, OneMachine(), stages=False)
    return {"actions": policy.act(task.new)["action"], "cpu_seconds": time.process_time() - began}


def best_constant(task: Task, seed: int) -> dict:
    """The action with the highest mean reward in the log; over episodes, the truly best one."""
    log = task.log
    weight = 1 / log["propensity"] if "propensity" in log else log["reward"] * 0 + 1
    means = (weight * log["reward"]).groupby(log["action"]).sum() / weight.groupby(
        log["action"]
    ).sum()
    always = {label: np.full(len(task.new), label, object) for label in means.index}
    if task.has_episodes:
        return {"actions": max(always.values(), key=task.gain)}
    return {"actions": always[means.idxmax()]}


@cache
def peer_process(environment: str) -> subprocess.Popen:
    """One for all jobs, since importing a peer takes longer than many a fit."""
    command = [
        peer_python(environment),
        ROOT / "benchmarks" / "peers" / f"{environment}_quality.py",
    ]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def peer(environment: str, name: str, task: Task, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        paths = {part: str(Path(folder) / f"{part}.parquet") for part in ("log", "new")}
        task.log.to_parquet(paths["log"], index=False)
        task.new.to_parquet(paths["new"], index=False)
        job = json.dumps({"peer": name, "seed": seed, "gamma": task.gamma, **paths})
        process = peer_process(environment)
        print(job, file=process.stdin, flush=True)
        return json.loads(next(line for line in process.stdout if line.startswith("{")))


def policy_forest(task: Task, seed: int) -> dict:
    return peer("econml", "forest" if task.is_real else "quick forest", task, seed)


METHODS = {
    OURS: ours,
    "best constant": best_constant,
    "LightGBM": partial(peer, "econml", "lightgbm"),
    "DRPolicyForest": policy_forest,
    "d3rlpy": partial(peer, "d3rlpy", "cql"),
}
MOST_FOREST_ROWS = 100_000
"""On the one larger log, of episodes with 25 actions, `DRPolicyForest` is left out for its time."""


@cache
def task_of(name: str, seed: int) -> Task:
    task_of.cache_clear()
    return (DEVELOPED_ON | MADE_LATER)[name](seed)


def measure(name: str, method: str, seed: int) -> dict | None:
    task = task_of(name, seed)
    if method == "d3rlpy" and not task.has_episodes:
        return None
    if method == "DRPolicyForest" and len(task.log) > MOST_FOREST_ROWS:
        return None
    found = METHODS[method](task, seed)
    gain = task.gain(np.asarray(found.pop("actions"), object))
    return found | {"gain": gain, "share": gain / task.possible if task.possible else None}


def runs_of(name: str, seeds: range, methods: list[str]) -> dict[str, list[dict]]:
    """Each method has a file of results, so that ours can be measured again alone."""
    runs: dict[str, list] = {method: [] for method in methods}
    for seed in range(real.FOLDS) if name in TRIALS else seeds:
        for method in methods:
            results = Results(f"quality {method}")
            runs[method].append(
                results.measure(f"{name}/{seed}", partial(measure, name, method, seed))
            )
    return {method: found for method, found in runs.items() if None not in found}


def report(title: str, runs: dict[str, dict[str, list[dict]]]) -> None:
    rows, ranks = [], {method: [] for method in METHODS}
    for name, by_method in runs.items():
        key = "gain" if name in TRIALS else "share"
        scores = {m: np.array([run[key] for run in found]) for m, found in by_method.items()}
        means = {method: round(found.mean(), 9) for method, found in scores.items()}
        for method, rank in zip(means, rankdata([-mean for mean in means.values()]), strict=True):
            ranks[method].append(rank)
        lead = scores[OURS] - scores[max(means.keys() - {OURS}, key=means.get)]
        error = lead.std(ddof=1) / np.sqrt(len(lead))
        cells = [f"{means[method]:.3g}" if method in means else "" for method in METHODS]
        rows.append([name, key, *cells, f"{lead.mean():+.2g} ± {error:.2g}"])
    rows.append(["Mean rank", "", *(f"{np.mean(r):.2f}" if r else "" for r in ranks.values()), ""])
    print_table([title, "", *METHODS, "Lead over the best peer"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="per log; a trial has five folds")
    parser.add_argument("--logs", nargs="*", help="only these")
    parser.add_argument("--methods", nargs="*", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--catalogue-seeds", type=int, default=1, help="per catalogue")
    parser.add_argument(
        "--actions", type=int, default=2000, help="per catalogue, with 20 rows each"
    )
    arguments = parser.parse_args()
    seeds = range(100, 100 + arguments.seeds)  # The learners were developed on lower seeds.
    for title, logs in (("Developed on", DEVELOPED_ON), ("Made later", MADE_LATER)):
        names = [name for name in logs if name in (arguments.logs or logs)]
        runs = {name: runs_of(name, seeds, arguments.methods) for name in names}
        if runs and OURS in arguments.methods and len(arguments.methods) > 1:
            report(title, runs)
    catalogues.report(
        range(100, 100 + arguments.catalogue_seeds), arguments.logs, arguments.actions
    )


if __name__ == "__main__":
    main()
