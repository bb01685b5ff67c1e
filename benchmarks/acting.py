"""Acting: one row beside d3rlpy's `predict`, and a large file beside reading and writing it.

Networks are trained by the latest release, so that both it and this code can act with them.
"""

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
    release_python,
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
    "pyarrow": {
        "csv": "import pyarrow.csv as c; c.write_csv(c.read_csv({0!r}), {1!r})",
        "parquet": "import pyarrow.parquet as p; p.write_table(p.read_table({0!r}), {1!r})",
    },
    "pandas": {
        "csv": "import pandas; pandas.read_csv({0!r}).to_csv({1!r}, index=False)",
        "parquet": "import pandas; pandas.read_parquet({0!r}).to_parquet({1!r})",
    },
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
    rows, log = len(next(iter(columns.values()))), out.with_suffix(".parquet")
    outcomes = {"action": np.arange(rows) % 3, "reward": np.arange(rows) % 2}
    pyarrow.parquet.write_table(pa.table(columns | outcomes), log)
    flags = ["--algorithm", "dqn", "--updates", "10", "--hidden", ",".join(map(str, hidden))]
    flags += ["--ignore", "user"] * ("user" in columns)
    command = [release_python(), "-m", "backtrail", "train", log, *flags, "--out", out]
    subprocess.run(command, check=True, capture_output=True, cwd=out.parent)


def one_row(hidden, calls):
    observations = np.random.default_rng(0).normal(size=(300, NUMBERS)).astype(np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        train({"obs": list(observations)}, hidden, policy := Path(scratch) / "policy")
        ours, released = (
            run_json([python, "-c", ONE_ROW, policy, calls], cwd=scratch)
            for python in (sys.executable, release_python())
        )
    peer = run_peer("d3rlpy", "d3rlpy_predict.py", NUMBERS, calls, *hidden)["microseconds"]
    return ours | {"release": released, "d3rlpy": peer}


def customers(rows):
    rng = np.random.default_rng(0)
    numbers = {f"x{i}": rng.normal(size=rows).round(5) for i in range(NUMBERS)}
    plan = pa.array(["free", "basic", "plus"]).take(rng.integers(3, size=rows))
    return {"user": np.arange(rows), "plan": plan} | numbers


def command_seconds(*arguments, python=sys.executable):
    command = [python, *map(str, arguments)]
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
        seconds = {"release": command_seconds(*act, python=release_python())}
        seconds["act"] = command_seconds(*act)
        assert FILES[format][0](out).num_rows == rows
        FILES[format][1](pa.table(customers(10)), few := source.with_stem("few"))
        seconds["start"] = command_seconds("-m", "backtrail", "act", policy, few, "--out", out)
        for library, scripts in COPY.items():
            seconds[library] = command_seconds("-c", scripts[format].format(str(source), str(out)))
        return seconds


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
        script = COPY["pyarrow"]["parquet"].format(source, out)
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
            f"{found[kind]:.0f} µs ({found['d3rlpy'] / found[kind]:.1f}× faster; "
            f"release {found['release'][kind]:.0f} µs)"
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
            copies = [
                f"{found[name]:.2f} s (`act` takes {found['act'] / found[name]:.1f}×)"
                for name in COPY
            ]
            lines.append(
                [
                    ",".join(map(str, hidden)),
                    format,
                    f"{found['act']:.2f} s (release {found['release']:.2f} s)",
                    f"{found['start']:.2f} s",
                    *copies,
                ]
            )
    print_table(
        [
            "Hidden",
            f"{options.rows:,} rows of",
            "`backtrail act`",
            "The same on 10 rows",
            "PyArrow reads and writes",
            "pandas reads and writes",
        ],
        lines,
    )
    compare_learners(results, options.rows)


if __name__ == "__main__":
    main()
