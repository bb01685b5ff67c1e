"""Rehearse the recurring loop: years of nightly looks at the gate and the watch, and whole projects.

Run `python -m benchmarks.rehearsal [PART ...]`.
"""

import argparse
import sys
import tempfile
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from scipy.stats import binomtest

import backtrail as bt
from backtrail.demo import Process
from backtrail.demo.process import FIRST_DAY
from benchmarks import rehearsal_years as quick
from benchmarks.harness import ROOT, Results, print_table, release_python, run_json
from benchmarks.rehearsal_project import Trial, whole_project

SCHEDULE = f"[schedule]\nstart = {FIRST_DAY.isoformat()}\nkeep = 2\n"

CONTROL = {
    "cartpole": (
        "CartPole-v0",
        195,
        """window = 30
[simulation]
env = "CartPole-v0"
steps = 2000
[training]
algorithm = "dqn"
updates = 2000
batch_size = 128
n_step = 3
set = {held_out = 0, reward_scale = 10}
""",
    ),
    "mountaincar": (
        "MountainCarContinuous-v0",
        90,
        """window = 30
[simulation]
env = "MountainCarContinuous-v0"
steps = 5000
noise_correlation = 0.95
[training]
algorithm = "td3"
updates = 2000
batch_size = 128
n_step = 5
explore = 0.5
set = {held_out = 0, reward_scale = 10}
""",
    ),
}

SHOP = """window = 14
[logs]
path = "logs"
episode = "user"
time = "sent_at"
action = "offer"
reward = "spend"
terminated = "terminated"
"""

NO_EFFECT = {
    "normal, 1,000 a day": Trial([0] * 365, users=1000),
    "2% conversion, 1,000 a day": Trial([0] * 365, users=1000, conversion=0.02),
}


def make_project(folder: str, config: str) -> bt.Project:
    (Path(folder) / "logs").mkdir()
    (Path(folder) / "backtrail.toml").write_text(SCHEDULE + config)
    return bt.Project(folder)


def control(name: str, seed: int, runs: int) -> dict[str, Any]:
    """The greedy policy's mean return after each run, and over 100 other episodes after the last."""
    env, _, config = CONTROL[name]
    means = []
    with tempfile.TemporaryDirectory() as folder:
        project = make_project(folder, f'{config}seed = {seed}\n[promotion]\nrule = "always"\n')
        for run in range(1, runs + 1):
            steps = project.run(FIRST_DAY + timedelta(days=run))["runs"][-1]["rows"]
            play = partial(bt.rollout, project.current, env, explore=0, keep=False)
            means.append(play(episodes=16, seed=0).mean_return)
        last = play(episodes=100, seed=1000)
    return {"means": means, "steps": steps, "mean": last.mean_return, "error": last.standard_error}


def shop(process: Process, config: str, customers: int, seed: int, days: int) -> dict[str, Any]:
    """Each day's customers are served by the live policy, and arrive as one exported file."""
    values, greedy = [], process.logging
    with tempfile.TemporaryDirectory() as folder:
        project, live = (
            make_project(folder, f"{config}[training]\nseed = {seed}\n"),
            process.logging,
        )
        for day in range(days):
            start = FIRST_DAY + timedelta(days=day)
            log = process.simulate(
                customers,
                seed * 1000 + day,
                policy=live,
                start=start,
                spread=timedelta(hours=12),
                gap=timedelta(hours=1),
                first_user=day * customers,
            )
            pq.write_table(log, project.path / "logs" / f"{start:%F}.parquet")
            runs = project.run(start + timedelta(days=1))["runs"]
            if runs[-1]["promoted"]:
                live = process.probabilities(bt.load(project.current))
                greedy = process.probabilities(bt.load(project.current).with_rule(explore=0))
            values.append(process.value(live))
    return {
        "values": values,
        "promoted": [run["id"] for run in runs if run["promoted"]],
        "share": process.share_of_gain(greedy),
    }


def report_control(results: Results, options: argparse.Namespace, name: str) -> None:
    env, target, _ = CONTROL[name]
    rows = []
    for seed in range(options.seeds):
        work = partial(control, name, seed, options.runs)
        found = results.measure(f"{name}/{options.runs}/{seed}", work)
        first = next((run for run, mean in enumerate(found["means"], 1) if mean >= target), "never")
        last = f"{found['mean']:.1f} ± {found['error']:.1f}"
        rows.append([env, seed, target, first, f"{found['steps']:,}", last])
    after = f"Greedy return after run {options.runs}"
    print_table(["Environment", "Seed", "Target", "First met in run", "Steps in all", after], rows)


def report_shop(results: Results, options: argparse.Namespace) -> None:
    process, rows = Process(), []
    low, high = process.value(process.logging), process.value(process.best())
    for seed in range(options.seeds):
        work = partial(shop, process, SHOP, 2000, seed, options.days)
        found = results.measure(f"shop/{options.days}/{seed}", work)
        shares = [(value - low) / (high - low) for value in found["values"]]
        fell = sum(after < before for before, after in zip([0, *shares], shares, strict=False))
        promoted = ", ".join(map(str, found["promoted"]))
        rows.append([seed, promoted, fell, f"{shares[-1]:.0%}", f"{found['share']:.0%}"])
    header = ["Seed", "Runs promoted", "Of those, truly worse", "Gain taken", "Exploration aside"]
    print_table(header, rows)


def report_years(results: Results, options: argparse.Namespace) -> None:
    """Years in which something is falsely promoted, or a policy that is no worse is taken back."""
    rows, seeds = [], range(options.years)
    for name, trial in NO_EFFECT.items():
        work = partial(quick.false_alarms, trial, seeds)
        counts = results.measure(f"years/{name}/{options.years}", work)
        chances = [binomtest(n, len(seeds), 0.05, "greater").pvalue for n in counts[:2]]
        rows.append([name, len(seeds), *counts, f"{min(chances):.2f}"])
    header = ["Outcome", "Years", "With a false promotion", "With a false rollback"]
    print_table([*header, "Promotion by the held-out gate", "Least p, against 5%"], rows)


def report_check(results: Results, options: argparse.Namespace) -> None:
    """Whole projects beside the quick simulation, on the same days."""
    rows = []
    for effect in (0, 0.05):
        for seed in range(options.seeds):
            trial = Trial([effect] * options.days, seed=seed)
            whole = results.measure(
                f"check/{effect}/{options.days}/{seed}", partial(whole_project, trial, True)
            )
            bounds = quick.nightly_bounds(trial, len(whole["bounds"]))
            gaps = np.subtract(bounds, np.array(whole["bounds"], float)) / trial.error
            first = next((run for run, bound in enumerate(bounds, 1) if bound > 0), None)
            rows.append(
                [effect, seed, len(bounds), whole["promoted"], first, f"{np.nanmedian(gaps):+.2f}"]
            )
    header = ["Effect", "Seed", "Runs", "Promoted in run", "In the simulation"]
    print_table([*header, "Simulated bound less the project's, in a day's errors"], rows)


def report_delay(results: Results, options: argparse.Namespace) -> None:
    """The run in which a real gain is promoted, with the same small network in both versions."""
    rows, script = [], ROOT / "benchmarks" / "rehearsal_project.py"
    for effect in (0.5, 0.15, 0.08):
        runs = [
            results.measure(
                f"delay/{name}/{effect}/{options.projects}",
                partial(run_json, [python, script, effect, options.projects, options.days]),
            )["runs"]
            for name, python in (("release", release_python()), ("now", sys.executable))
        ]
        rows.append([effect, *(f"{np.median(own):g} ({', '.join(map(str, own))})" for own in runs)])
    print_table(["Effect", "Median run under the release", "Now"], rows)


def report_reversal(results: Results, options: argparse.Namespace) -> None:
    """An effect of half a deviation turns round, with 4,000 decisions a day."""
    rows = []
    for good in (3, options.good_days):
        effects = [0.5] * good + [-0.5] * 3
        whole = results.measure(f"reversal/{good}", partial(whole_project, Trial(effects)))
        waits = [
            quick.night_of_rollback(Trial(effects, seed=seed)) for seed in range(options.years)
        ]
        within = [
            sum(wait is not None and good < wait <= good + n for wait in waits) for n in (1, 3)
        ]
        runs = whole["rolled_back"] and whole["rolled_back"] - good
        rows.append([good, runs, len(waits), *within])
    header = ["Good days", "Runs that a whole project needs", "Simulations", "Out in 1 run", "In 3"]
    print_table(header, rows)


def main() -> None:
    reports = {name: partial(report_control, name=name) for name in CONTROL} | {
        "shop": report_shop,
        "years": report_years,
        "check": report_check,
        "delay": report_delay,
        "reversal": report_reversal,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(reports)}. Default: all.")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--years", type=int, default=200, help="Quick simulations of each kind.")
    parser.add_argument("--projects", type=int, default=5, help="For each effect, under delay.")
    parser.add_argument("--days", type=int, default=30, help="Runs of a whole project.")
    parser.add_argument("--good-days", type=int, default=100, help="Before the late reversal.")
    parser.add_argument("--runs", type=int, default=8, help="Runs in each environment.")
    options, results = parser.parse_args(), Results("rehearsal")
    if unknown := set(options.parts) - set(reports):
        parser.error(f"There is no part {min(unknown)!r}.")
    warnings.simplefilter("ignore")
    for part in options.parts or reports:
        reports[part](results, options)


if __name__ == "__main__":
    main()
