"""Are the intervals and verdicts right as often as they say, on processes with exact values?"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import binom

import backtrail as bt
from benchmarks.calibration_cases import all_cases
from benchmarks.calibration_logs import Case
from benchmarks.calibration_traps import TRAINED, TRAPS, Market
from benchmarks.harness import Results, hardware, print_table, release_python, run_json, run_peer
from benchmarks.processes import ACTIONS, PROCESSES, Process

BATCH = 20
FIRST_SEED = 1000
"""The estimators were developed on logs with lower seeds."""
NO_GAIN = 1e-3
"""Click rates are cut off at 0, which leaves a gain that was meant to be none just above it."""
PEER_UPDATES = {"bandit, rare clicks": 2000, "5 steps": 3000, "40 steps": 8000, "open": 8000}
"""d3rlpy copies its target every 100 updates, and each copy looks one step further."""


def judge(name: str, first: int) -> list[dict]:
    """What `evaluate` says of the reward, without the time that its other comparisons take."""
    from backtrail.evaluation.judgement import Judgement
    from backtrail.evaluation.study import Study, one_thread

    case, runs = all_cases()[name], []
    for seed in range(first, first + BATCH):
        with one_thread():
            study = Study.of(
                bt.read(case.log(seed), **case.reading), **{"gamma": 0.99} | case.options
            )
            found = Judgement(study, study.compare(case.policy))
            value, _, gain = (interval.to_dict() for interval in found.comparison.shown())
            runs.append({"verdict": found.verdict, "value": value, "difference": gain})
    return runs


def judge_catalogue(name: str, first: int) -> list[dict]:
    runs = []
    for seed in range(first, first + BATCH):
        market = Market(TRAPS[name], seed)
        found = market.compare()
        run = {"verdict": found.verdict, "difference": found.shown()[2].to_dict()}
        runs.append(run | {"gain": market.gain, "pooled": found.is_pooled})
    return runs


def train_on_catalogue(name: str, first: int) -> list[dict]:
    runs = []
    for seed in range(first, first + BATCH):
        market = Market(TRAINED[name], seed)
        policy = bt.train(market.logs()[0])
        result = policy.training["evaluation"]
        run = {key: result[key] for key in ("verdict", "difference")}
        run["pooled"] = result["diagnostics"]["headline"] == "pooled_doubly_robust"
        runs.append(run | {"gain": np.mean([market.gain_of(stage) for stage in policy.stages])})
    return runs


def catalogue_row(name: str, runs: list[dict]) -> list[str]:
    """Each log has items of its own, and so a true gain of its own."""
    real = [run["verdict"] == "better" for run in runs if run["gain"] > NO_GAIN]
    false = [run["verdict"] == "better" for run in runs if run["gain"] <= NO_GAIN]
    shares = [
        np.mean([run["pooled"] for run in runs]),
        np.mean([covers(run["difference"], run["gain"]) for run in runs]),
        np.mean([run["difference"]["low"] is None for run in runs]),
    ]
    power, error = (f"{sum(said)} of {len(said)}" if said else "" for said in (real, false))
    error += " (too high)" * bool(binom.sf(sum(false) - 1, len(false), 0.025) < 0.05)
    gain = np.mean([run["gain"] for run in runs])
    return [name, f"{gain:z.2f}", *(f"{share:.0%}" for share in shares), power, error]


def judge_as_released(name: str, first: int) -> list[dict]:
    command = [release_python(), "-m", "benchmarks.calibration_cases", name, first, BATCH]
    return run_json(command)["runs"]


def row(name: str, case: Case, runs: list[dict], released: list[dict]) -> list[str]:
    """A `better` is power where the true gain is above zero, and an error elsewhere."""
    better = sum(run["verdict"] == "better" for run in runs)
    alarming = case.gain <= 0 and binom.sf(better - 1, len(runs), 0.025) < 0.05
    shares = [
        np.mean([covers(run["difference"], case.gain) for run in runs]),
        np.mean([run["difference"]["low"] is None for run in runs]),
        better / len(runs),
    ]
    held, withheld, said = (f"{share:.0%}" for share in shares)
    power, error = (said, "") if case.gain > 0 else ("", said + " (too high)" * bool(alarming))
    before = f"{np.mean([run['verdict'] == 'better' for run in released]):.0%}" if released else ""
    return [name, str(len(runs)), f"{case.gain:.3g}", held, withheld, power, error, before]


def peer_estimate(process: Process, seed: int, updates: int) -> float:
    log = process.simulate(seed)
    order = np.lexsort((log["time"], log["episode"]))
    log = {name: column[order] for name, column in log.items()}
    last = np.append(np.diff(log["episode"]) != 0, True)
    columns = [log["level"], log["noise"], *(log["region"] == r for r in np.unique(log["region"]))]
    if process.steps:  # Our estimators know the step, so the peer gets it too.
        columns.append(log["time"] / process.steps)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder) / "log.npz",
            observations=np.column_stack(columns).astype(np.float32),
            actions=np.searchsorted(ACTIONS, log["action"]),
            rewards=log["reward"].astype(np.float32),
            terminals=log["terminated"],
            timeouts=last & ~log["terminated"],
            starts=log["time"] == 0,
            policy=process.policy.argmax(axis=1),
            gamma=process.gamma,
        )
        return run_peer("d3rlpy", "d3rlpy_fqe.py", path, updates)["estimate"]


def covers(interval: dict, truth: float) -> bool:
    return interval["low"] is None or interval["low"] <= truth <= interval["high"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=100, help=f"per process, in steps of {BATCH}")
    parser.add_argument("--release-logs", type=int, default=100, help="judged by the release too")
    parser.add_argument("--peer-logs", type=int, default=3, help="per process that d3rlpy runs on")
    parser.add_argument("--only", nargs="+", choices=list(all_cases()), metavar="PROCESS")
    parser.add_argument("--catalogue-logs", type=int, default=60, help="per kind of catalogue")
    parser.add_argument("--trained-logs", type=int, default=20, help="that `auto` learns from")
    parser.add_argument("--only-catalogues", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    results, rows, runs = Results("calibration"), [], {}

    def measured(work, name: str, logs: int) -> list[dict]:
        batches = (
            results.measure(f"{work.__name__}/{name}/{first}", partial(work, name, first))
            for first in range(FIRST_SEED, FIRST_SEED + logs, BATCH)
        )
        return [run for batch in batches for run in batch]

    print(f"On {hardware()}. A withheld interval counts as held.\n")
    if not arguments.only:
        kinds = [
            ("", judge_catalogue, TRAPS, arguments.catalogue_logs),
            ("`auto`: ", train_on_catalogue, TRAINED, arguments.trained_logs),
        ]
        print_table(
            [
                "Catalogue",
                "True gain",
                "Pooled",
                "Gain held",
                "Withheld",
                "Power",
                "False `better`",
            ],
            [
                catalogue_row(prefix + name, measured(work, name, logs))
                for prefix, work, traps, logs in kinds
                for name in traps
                if logs
            ],
        )
    if arguments.only_catalogues:
        return

    for name, case in all_cases().items():
        if arguments.only and name not in arguments.only:
            continue
        runs[name] = measured(judge, name, arguments.logs)
        has_new_flags = {*case.reading, *case.options} - {"gamma", "idle"}
        released = measured(judge_as_released, name, 0 if has_new_flags else arguments.release_logs)
        rows.append(row(name, case, runs[name], released))
    header = ["Process", "Logs", "True gain", "Gain held", "Withheld", "Power", "False `better`"]
    print_table([*header, "The release's `better`"], rows)

    rows = []
    for name, updates in PEER_UPDATES.items() if arguments.peer_logs and not arguments.only else ():
        process, seeds = PROCESSES[name], range(FIRST_SEED, FIRST_SEED + arguments.peer_logs)
        value = process.truth()[0]
        ours = [run["value"]["estimate"] for run in runs[name][: len(seeds)]]
        theirs = [
            results.measure(f"d3rlpy/{name}/{seed}", partial(peer_estimate, process, seed, updates))
            for seed in seeds
        ]
        errors = [np.abs(np.array(found) / value - 1).mean() for found in (ours, theirs)]
        rows.append([name, f"{value:.3g}", f"{updates:,}", *errors])
    if rows:
        rows.append(["mean", "", "", *np.mean([row[3:] for row in rows], axis=0)])
        print(
            f"Mean absolute error of the value, on the first {arguments.peer_logs} logs of each.\n"
        )
        print_table(
            ["Process", "True value", "d3rlpy's updates", "backtrail", "d3rlpy's FQE"],
            [[*row[:3], *(f"{error:.1%}" for error in row[3:])] for row in rows],
        )


if __name__ == "__main__":
    main()
