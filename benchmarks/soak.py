"""Serve a project under load, on loopback, while its runs promote, roll back and are killed.

Then check that every answered decision and reward is in the log once, that no request failed, and
that the server's memory is flat. `--age` instead compares the cost of a late run with run 30's.
"""

import argparse
import http.client
import json
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import backtrail as bt
from backtrail.logs.formats.decision_log import read_decisions
from benchmarks.harness import RESULTS, hardware, print_table
from benchmarks.rehearsal_project import Trial, open_project, run_day

PERIOD_SECONDS, PERIODS_PER_TURN, CLIENTS = 15, 4, 3
CONFIG = """
[logs]
path = "logs"
time = "time"
[schedule]
start = {start:%Y-%m-%dT%H:%M:%S}
every = "{seconds}s"
window = 2
keep = 3
[training]
algorithm = "linear"
explore = 0.3
[promotion]
rollback = true
"""
COMMAND = [sys.executable, "-m", "backtrail"]


def first_project(folder: Path) -> bt.Project:
    """One randomised period, in which `push` pays, so that a policy is live."""
    start = datetime.now(UTC).replace(tzinfo=None, microsecond=0) - timedelta(
        seconds=PERIOD_SECONDS
    )
    (folder / "backtrail.toml").write_text(CONFIG.format(start=start, seconds=PERIOD_SECONDS))
    (folder / "logs").mkdir()
    rng = np.random.default_rng(0)
    pushed = rng.random(2000) < 0.5
    rows = {
        "time": [start] * 2000,
        "x": rng.random(2000),
        "action": np.where(pushed, "push", "wait"),
    }
    rows |= {"reward": pushed + rng.normal(size=2000), "propensity": np.full(2000, 0.5)}
    pq.write_table(pa.table(rows), folder / "logs" / "first.parquet")
    project = bt.Project(folder)
    project.run(start + timedelta(seconds=PERIOD_SECONDS))
    return project


class Load:
    """Clients that reward each decision, and retry some rewards. The action that pays keeps changing."""

    def __init__(self, port: int) -> None:
        self.port, self.began, self.stop = port, time.monotonic(), threading.Event()
        self.answered, self.versions, self.failures = [], set(), []

    def client(self, seed: int) -> None:
        rng = random.Random(seed)
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            while not self.stop.is_set():
                try:
                    self._round(connection, rng)
                except (OSError, http.client.HTTPException) as error:
                    self.failures.append(repr(error))
                    connection.close()

    def _round(self, connection: http.client.HTTPConnection, rng: random.Random) -> None:
        rows = [{"x": rng.random()} for _ in range(rng.choice([1, 1, 5]))]
        turn = (time.monotonic() - self.began) // (PERIOD_SECONDS * PERIODS_PER_TURN)
        for decision in post(connection, "/act", {"rows": rows})["decisions"]:
            reward = (decision["action"] == ("wait" if turn % 2 == 0 else "push")) + rng.gauss(0, 1)
            body = {"id": decision["id"], "reward": reward, "idempotency_key": "only"}
            for _ in range(1 + (rng.random() < 0.1)):
                post(connection, "/reward", body)
            self.answered.append((decision["id"], decision["action"], reward))
            self.versions.add(decision["version"])


def post(connection: http.client.HTTPConnection, route: str, body: dict) -> dict:
    connection.request("POST", route, json.dumps(body).encode())
    answer = connection.getresponse()
    content = answer.read()
    if answer.status != 200:
        raise http.client.HTTPException(f"{answer.status}: {content!r}")
    return json.loads(content)


def operate(project: bt.Project, stop: threading.Event) -> Counter:
    """Runs, promotions and rollbacks, a third of which get a signal at a random moment."""
    rng, counts, usual = random.Random(0), Counter(), {}
    while not stop.is_set():
        name = rng.choices(["run", "promote", "rollback"], [6, 1, 1])[0]
        began = time.monotonic()
        patience = rng.random() * usual.get(name, 2) if rng.random() < 1 / 3 else None
        output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*COMMAND, name, project.path], **output) as process:
            try:
                errors = process.communicate(timeout=patience)[1]
                usual[name] = max(usual.get(name, 0) / 2, time.monotonic() - began)
                # There may be nothing to roll back to, which is a plain refusal.
                if "Traceback" in errors or (name == "run" and process.returncode):
                    counts["failed"] += 1
                    print(errors, file=sys.stderr)
            except subprocess.TimeoutExpired:
                process.send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
                process.communicate()
                counts["killed"] += 1
        counts["commands"] += 1
        counts["failed"] += (project.path / "current").resolve() != project.current
    return counts


def resident_megabytes(process: subprocess.Popen) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1024


def soak(seconds: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        project, memory = first_project(Path(folder)), []
        serving = [*COMMAND, "serve", folder, "--port", "0"]
        with subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as server:
            load = Load(int(re.search(r"127.0.0.1:(\d+)", server.stderr.readline())[1]))
            with ThreadPoolExecutor(CLIENTS + 2) as pool:
                told = pool.submit(server.stderr.read)
                clients = [pool.submit(load.client, seed) for seed in range(CLIENTS)]
                operator = pool.submit(operate, project, load.stop)
                try:
                    while time.monotonic() < load.began + seconds:
                        time.sleep(1)
                        memory.append(resident_megabytes(server))
                finally:
                    load.stop.set()
                    counts = [task.result() for task in [*clients, operator]][-1]
                    server.terminate()
        table = read_decisions(Path(folder) / "decisions")[0]
        logged = zip(
            *(table[name].to_pylist() for name in ("decision_id", "action", "reward")), strict=True
        )
        logged, answered, runs = Counter(logged), Counter(load.answered), project.status()["runs"]
    quarters = [np.median(part) for part in np.array_split(memory, 4)]
    faults = {
        "Decisions or rewards lost": (answered - logged).total(),
        "Doubled or changed": (logged - answered).total(),
        "Requests that failed": len(load.failures),
        "Commands that failed, or left a half switch": counts["failed"],
    }
    facts = {
        "Seconds": seconds,
        "Decisions, each with its reward": f"{answered.total():,}",
        "Runs": len(runs),
        "Promoted by the gate": sum((run["reason"] or "").startswith("Promoted:") for run in runs),
        "Rolled back by the watch": sum("was rolled back" in (run["reason"] or "") for run in runs),
        "Commands, and those killed": f"{counts['commands']}, {counts['killed']}",
        "Swaps of the served policy": told.result().count("Now serving"),
        "Server's memory by quarter, MB": ", ".join(f"{size:.0f}" for size in quarters),
    }
    print_table(["", hardware()], [*(facts | faults).items()])
    if any(faults.values()):
        sys.exit(f"The soak failed. {load.failures[:3]}")


def age(runs: int, users: int) -> None:
    """No policy is ever promoted, so each run judges a whole window, as run 30 does.

    Both projects are kept with the results. Their next runs are timed in turn, on copies.
    """
    trial = Trial([0] * runs, users)
    projects = {run: open_project(RESULTS / f"age-{run}-{users}") for run in (30, runs)}
    for run, project in projects.items():
        for period in range(max(len(project.status()["runs"]), 1), run):
            run_day(project, trial, period)

    def seconds(run: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(projects[run].path, folder, symlinks=True, dirs_exist_ok=True)
            began = time.process_time()
            run_day(bt.Project(folder), trial, run)
            return time.process_time() - began

    early, late = np.median([[seconds(run) for run in projects] for _ in range(5)], axis=0)
    header = ["Rows a day", "CPU seconds of run 30", f"Of run {runs}", "Ratio"]
    print_table(header, [[users, f"{early:.2f}", f"{late:.2f}", f"{late / early:.2f}"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--age", type=int, metavar="RUNS", help="such as 300")
    parser.add_argument("--users", type=int, default=1000, help="a day, under --age")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    if given.age:
        age(given.age, given.users)
    else:
        soak(60 * given.minutes)


if __name__ == "__main__":
    main()
