"""Whether limits hold and at what gain, whether segments' intervals cover, and how good rules are.

python -m benchmarks.signoff [limits] [segments] [rules] [--seeds N] [--logs N]
"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import backtrail as bt
from backtrail import cluster
from backtrail.jobs.learning import learn
from backtrail.spec import TrainOptions
from benchmarks.harness import Results, print_table, run_peer
from benchmarks.signoff.processes import LIMITED
from benchmarks.signoff.segments import SEGMENTED

FIRST_SEED = 100  # The methods were developed on lower seeds.


def trained(logs, **options):
    """The policy that `train` saves, without the stages that take most of its time."""
    with cluster.optional(None, None) as machines:
        return learn(logs, TrainOptions.parse(options), machines, stages=False)


def limited(process, seed):
    rng = np.random.default_rng(seed)
    logs, later = (bt.read(process.log(rng), **process.reading) for _ in range(2))
    policy = trained(logs, limit=process.limits, seed=seed, **process.training)
    gain, used = process.truth(policy)
    new = policy.replace(trained_on=policy.trained_on[:0], fingerprints=policy.fingerprints[:0])
    proven = all(each["holds"] for each in bt.evaluate(new, later, limit=process.limits).limits)
    return {"gain": gain, "used": max(used), "proven": proven}


def limits(seeds):
    results, rows = Results("signoff limits"), []
    for name, process in LIMITED.items():
        runs = [
            results.measure(f"{name}/{seed}", partial(limited, process, seed)) for seed in seeds
        ]
        gain, used, proven = (np.array([run[key] for run in runs]) for key in runs[0])
        spending = [f"{used.mean():.0%}", f"{used.max():.0%}"]
        gains = [f"{gain.mean():.0%}", f"{gain.min():.0%}"]
        rows.append([name, *spending, *gains, f"{proven.sum()} of {len(runs)}"])
    header = ["Limit used", "At most", "Share of the best gain", "At least", "Proven on a new log"]
    print_table(["Process", *header], rows)


def segments(seeds):
    results, rows = Results("signoff segments"), []
    for name, covered in SEGMENTED.items():
        runs = [results.measure(f"{name}/{seed}", partial(covered, seed)) for seed in seeds]
        hits = np.concatenate(runs)
        rows.append([name, f"{len(hits):,}", f"{hits.mean():.1%}"])
    print_table(["Segments", "Intervals", "That hold the truth"], rows)


def trees(make, seed):
    """The gain of our rules of depth 2, and of EconML's."""
    task = make(seed)
    policy = trained(bt.read(task.log), algorithm="rules", gamma=task.gamma, seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / name for name in ("log.parquet", "new.parquet")]
        task.log.to_parquet(paths[0], index=False)
        task.new.to_parquet(paths[1], index=False)
        theirs = run_peer("econml", "econml_tree.py", *paths, 2, seed)["actions"]
    gains = [
        task.gain(np.asarray(each, object)) for each in (policy.act(task.new)["action"], theirs)
    ]
    return [gain / (task.possible or 1) for gain in gains]


def rules(seeds):
    from benchmarks.quality.__main__ import DEVELOPED_ON, MADE_LATER, TRIALS
    from benchmarks.quality.real import FOLDS

    results, rows = Results("signoff rules"), []
    for name, make in (DEVELOPED_ON | MADE_LATER).items():
        own = range(FOLDS) if name in TRIALS else seeds
        runs = np.array(
            [results.measure(f"{name}/{seed}", partial(trees, make, seed)) for seed in own]
        )
        lead = runs[:, 0] - runs[:, 1]
        error = lead.std(ddof=1) / np.sqrt(len(lead))
        means = [f"{mean:.3g}" for mean in runs.mean(axis=0)]
        rows.append(
            [
                name,
                "gain" if name in TRIALS else "share",
                *means,
                f"{lead.mean():+.2g} ± {error:.2g}",
            ]
        )
    print_table(["Log", "", "rules", "DRPolicyTree", "Lead"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["limits", "segments", "rules"])
    parser.add_argument("--seeds", type=int, default=5, help="per process, for limits and rules")
    parser.add_argument("--logs", type=int, default=200, help="per process, for segments")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", bt.BacktrailWarning)
    for part, run in {"limits": limits, "segments": segments, "rules": rules}.items():
        count = arguments.logs if part == "segments" else arguments.seeds
        if part in arguments.parts:
            run(range(FIRST_SEED, FIRST_SEED + count))


if __name__ == "__main__":
    main()
