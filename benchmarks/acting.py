"""Acting: one row beside d3rlpy's `predict`, and a large file beside reading and writing it."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import backtrail as bt
from benchmarks.harness import (
    DATA,
    Results,
    hardware,
    print_table,
    run_json,
    run_peer,
    timed,
)

NETWORKS = ((64, 64), (256, 256))
NUMBERS = 8
HILLSTROM, LEARNERS = DATA / "trials" / "hillstrom.csv.gz", ("constant", "linear", "rules", "auto")
ONE_ROW = """
import json, sys, timeit, numpy, backtrail
policy, calls = backtrail.load(sys.argv[1]), int(sys.argv[2])
arrays = {"obs": numpy.random.default_rng(0).normal(size=(1, 8)).astype("float32")}
given = {"row": {"obs": arrays["obs"][0].tolist()}, "arrays": arrays}
best = lambda rows: min(timeit.repeat(lambda: policy.act(rows), number=calls, repeat=7))
print(json.dumps({kind: 1e6 * best(rows) / calls for kind, rows in given.items()}))
"""
FILES = {
    "csv": (pyarrow.csv.read_csv, pyarrow.csv.write_csv),
    "parquet": (pyarrow.parquet.read_table, pyarrow.parquet.write_table),
}
# Both sides are whole commands, so both pay for starting Python and for their imports.
COPY = {
    "csv": "import pyarrow.csv as c; c.write_csv(c.read_csv({0!r}), {1!r})",
    "parquet": "import pyarrow.parquet as p; p.write_table(p.read_table({0!r}), {1!r})",
}
# PyArrow imports pandas wherever it is installed, which `act` keeps it from doing.
WITHOUT_PANDAS = """
import sys
class Finder:
    def find_spec(name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Finder)
"""


def train(columns, hidden, out):
    rows = len(next(iter(columns.values())))
    outcomes = {"action": np.arange(rows) % 3, "reward": np.arange(rows) % 2}
    logs = bt.read(pa.table(columns | outcomes), ignore=["user"] * ("user" in columns))
    bt.train(logs, algorithm="dqn", updates=10, hidden=hidden, out=out)


def one_row(hidden, calls):
    observations = np.random.default_rng(0).normal(size=(300, NUMBERS)).astype(np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        train({"obs": list(observations)}, hidden, policy := Path(scratch) / "policy")
        ours = run_json([sys.executable, "-c", ONE_ROW, policy, calls], cwd=scratch)
    peer = run_peer("d3rlpy", "d3rlpy_predict.py", NUMBERS, calls, *hidden)["microseconds"]
    return ours | {"d3rlpy": peer}


def customers(rows):
    rng = np.random.default_rng(0)
    numbers = {f"x{i}": rng.normal(size=rows).round(5) for i in range(NUMBERS)}
    plan = pa.array(["free", "basic", "plus"]).take(rng.integers(3, size=rows))
    return {"user": np.arange(rows), "plan": plan} | numbers


def command_seconds(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return min(
        timed(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in range(3)
    )


def whole_file(hidden, format, rows):
    with tempfile.TemporaryDirectory() as scratch:
        policy, source, out = (
            Path(scratch) / name for name in ("policy", f"rows.{format}", f"out.{format}")
        )
        train(customers(1000), hidden, policy)
        FILES[format][1](pa.table(customers(rows)), source)
        act = "-m", "backtrail", "act", policy, source, "--out", out
        seconds = {"act": command_seconds(*act)}
        assert FILES[format][0](out).num_rows == rows
        return seconds | {"copy": command_seconds("-c", COPY[format].format(str(source), str(out)))}


def hillstrom(algorithm, rows):
    """A policy for the e-mail trial, on its customers drawn with replacement."""
    trial = pyarrow.csv.read_csv(HILLSTROM).drop_columns(["conversion", "spend"])
    logs = bt.read(trial, action="segment", reward="visit", propensity="uniform")
    drawn = trial.take(np.random.default_rng(0).integers(len(trial), size=rows))
    with tempfile.TemporaryDirectory() as scratch:
        policy, source, out = (
            f"{scratch}/{name}" for name in ("policy", "in.parquet", "out.parquet")
        )
        bt.train(logs, algorithm=algorithm).save(policy)
        pyarrow.parquet.write_table(drawn.drop_columns(["segment", "visit"]), source)
        seconds = command_seconds("-m", "backtrail", "act", policy, source, "--out", out)
        assert pyarrow.parquet.read_metadata(out).num_rows == rows
        script = COPY["parquet"].format(source, out)
        copy, lean = (command_seconds("-c", start + script) for start in ("", WITHOUT_PANDAS))
    return {"act": seconds, "pyarrow": copy, "without pandas": lean}


def compare_learners(results, rows):
    if not HILLSTROM.exists():
        print(f"No figures by learner: {HILLSTROM} is missing.")
        return
    lines = []
    for name in LEARNERS:
        found = results.measure(f"learner {name} {rows}", partial(hillstrom, name, rows))
        copies = [
            f"{found[peer]:.2f} s (`act` takes {found['act'] / found[peer]:.1f}×)"
            for peer in ("pyarrow", "without pandas")
        ]
        lines.append([name, f"{found['act']:.2f} s", *copies])
    header = [
        "Policy",
        f"`act`, {rows:,} Parquet rows",
        "PyArrow's copy",
        "The same without pandas",
    ]
    print_table(header, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows in the file")
    parser.add_argument("--calls", type=int, default=2000, help="single decisions per timing")
    options, results = parser.parse_args(), Results("acting")
    print(f"{hardware()}\n")

    lines = []
    for hidden in NETWORKS:
        found = results.measure(
            f"one row {hidden} {options.calls}",
            lambda hidden=hidden: one_row(hidden, options.calls),
        )
        ours = [
            f"{found[kind]:.0f} µs ({found['d3rlpy'] / found[kind]:.1f}× faster)"
            for kind in ("row", "arrays")
        ]
        lines.append([",".join(map(str, hidden)), f"{found['d3rlpy']:.0f} µs", *ours])
    print_table(["Hidden", "d3rlpy `predict`", "`act`, row dict", "`act`, dict of arrays"], lines)

    lines = []
    for hidden in NETWORKS:
        for format in FILES:
            found = results.measure(
                f"file {hidden} {format} {options.rows}",
                lambda hidden=hidden, format=format: whole_file(hidden, format, options.rows),
            )
            times = [f"{found[name]:.2f} s" for name in ("act", "copy")]
            ratio = f"{found['act'] / found['copy']:.1f}×"
            lines.append([",".join(map(str, hidden)), format, *times, ratio])
    print_table(["Hidden", f"{options.rows:,} rows of", "`act`", "PyArrow's copy", "Ratio"], lines)
    compare_learners(results, options.rows)


if __name__ == "__main__":
    main()
