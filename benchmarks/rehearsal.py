"""Rehearse the recurring loop from a random start, and count promotions where nothing matters.

Run `python -m benchmarks.rehearsal [PART ...]`. Nothing here is timed.
"""

import argparse
import tempfile
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

import backtrail as bt
from backtrail.demo import Process
from backtrail.demo.process import FIRST_DAY
from benchmarks.harness import Results, print_table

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

SHOP = """window = {window}
[logs]
path = "logs"
episode = "user"
time = "sent_at"
action = "offer"
reward = "spend"
terminated = "terminated"
[training]
algorithm = "{algorithm}"
updates = {updates}
hidden = {hidden}
batch_size = 128
set = {{held_out = 0}}
"""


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
    values = []
    with tempfile.TemporaryDirectory() as folder:
        project, live = make_project(folder, f"{config}seed = {seed}\n"), process.logging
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
            values.append(process.value(live))
    return {
        "values": values,
        "promoted": [run["id"] for run in runs if run["promoted"]],
        "judged": sum(run["verdict"] is not None for run in runs),
        "better": sum(run["verdict"] == "better" for run in runs),
    }


def report_control(results: Results, name: str, options: argparse.Namespace) -> None:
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
    config = SHOP.format(window=14, algorithm="dqn", updates=1000, hidden=[64, 64])
    low, high = process.value(process.logging), process.value(process.best())
    for seed in range(options.seeds):
        work = partial(shop, process, config, 2000, seed, options.days)
        found = results.measure(f"shop/{options.days}/{seed}", work)
        shares = [(value - low) / (high - low) for value in found["values"]]
        fell = sum(after < before for before, after in zip([0, *shares], shares, strict=False))
        rows.append(
            [seed, ", ".join(map(str, found["promoted"])), fell, f"{shares[-1]:.0%}", "80%"]
        )
    header = ["Seed", "Runs promoted", "Of those, truly worse", "Gain taken, exploring", "Target"]
    print_table(header, rows)


def report_no_effect(results: Results, options: argparse.Namespace) -> None:
    config = SHOP.format(window=7, algorithm="dqn", updates=100, hidden=[16])
    projects = [
        results.measure(
            f"no-effect/{options.days}/{seed}",
            partial(shop, Process(effect=False), config, 200, seed, options.days),
        )
        for seed in range(options.projects)
    ]
    totals = [sum(project[key] for project in projects) for key in ("judged", "better")]
    promoting = sum(bool(project["promoted"]) for project in projects)
    header = ["Projects", "Runs judged", "Verdicts of better", "Projects that promoted", "Target"]
    print_table(header, [[len(projects), *totals, promoting, "at most 2 of 20"]])


def main() -> None:
    parts = [*CONTROL, "shop", "no-effect"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Any of {', '.join(parts)}. Default: all.")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--projects", type=int, default=20)
    parser.add_argument("--days", type=int, default=30, help="Runs of each shop project.")
    parser.add_argument("--runs", type=int, default=8, help="Runs in each environment.")
    options, results = parser.parse_args(), Results("rehearsal")
    if unknown := set(options.parts) - set(parts):
        parser.error(f"There is no part {min(unknown)!r}.")
    warnings.simplefilter("ignore")
    for part in options.parts or parts:
        if part in CONTROL:
            report_control(results, part, options)
        else:
            (report_shop if part == "shop" else report_no_effect)(results, options)


if __name__ == "__main__":
    main()
