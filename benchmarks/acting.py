"""Acting: one row beside d3rlpy's `predict`, and a large file beside reading and writing it."""

import argparse
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import backtrail as bt
from benchmarks.harness import Results, hardware, print_table, run_peer, timed

NETWORKS = ((64, 64), (256, 256))
NUMBERS = 8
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


def train(columns, hidden):
    rows = len(next(iter(columns.values())))
    log = columns | {"action": np.arange(rows) % 3, "reward": np.arange(rows) % 2}
    return bt.train(
        bt.read(log, ignore="user") if "user" in log else bt.read(log),
        algorithm="dqn",
        updates=10,
        hidden=hidden,
    )


def microseconds(call, calls):
    call()
    return 1e6 * min(timeit.repeat(call, number=calls, repeat=7)) / calls


def one_row(hidden, calls):
    observations = np.random.default_rng(0).normal(size=(300, NUMBERS)).astype(np.float32)
    policy = train({"obs": observations}, hidden)
    row, arrays = {"obs": observations[0].tolist()}, {"obs": observations[:1]}
    return {
        "row": microseconds(lambda: policy.act(row), calls),
        "arrays": microseconds(lambda: policy.act(arrays), calls),
        "d3rlpy": run_peer("d3rlpy", "d3rlpy_predict.py", NUMBERS, calls, *hidden)["microseconds"],
    }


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
        train(customers(1000), hidden).save(policy)
        FILES[format][1](pa.table(customers(rows)), source)
        seconds = {"act": command_seconds("-m", "backtrail", "act", policy, source, "--out", out)}
        assert FILES[format][0](out).num_rows == rows
        FILES[format][1](pa.table(customers(10)), few := source.with_stem("few"))
        seconds["start"] = command_seconds("-m", "backtrail", "act", policy, few, "--out", out)
        for library, scripts in COPY.items():
            seconds[library] = command_seconds("-c", scripts[format].format(str(source), str(out)))
        return seconds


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
            copies = [
                f"{found[name]:.2f} s (`act` takes {found['act'] / found[name]:.1f}×)"
                for name in COPY
            ]
            lines.append(
                [
                    ",".join(map(str, hidden)),
                    format,
                    f"{found['act']:.2f} s",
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


if __name__ == "__main__":
    main()
