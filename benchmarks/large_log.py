"""Convert and train on a log far larger than `--memory`: peak memory, and speed against in-memory.

python -m benchmarks.large_log [--rows 50000000] [--memory 1GB] [--updates 30000]

It needs about 300 bytes of disk per row. The in-memory run holds at most `--held-rows` rows, so
that it fits an ordinary machine; fewer rows can only make that run faster.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import Results, hardware, print_table
from benchmarks.shuffled_log import measure, write_shuffled_log


def run(rows: int, held_rows: int, memory: str, updates: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="backtrail-benchmark-") as scratch:
        log, store = Path(scratch) / "log", Path(scratch) / "store"
        write_shuffled_log(log, rows)
        convert = measure(
            "-m", "backtrail", "convert", log, "--out", store, "--memory", memory, "--json"
        )
        if (converted := convert.pop("result")["rows"]) != rows:
            raise RuntimeError(f"Converted {converted} of {rows} rows.")

        def train(name: str, *arguments: object) -> dict[str, Any]:
            options = ("--algorithm", "cql", "--updates", updates, "--json")
            found = measure(
                "-m", "backtrail", "train", *arguments, *options, "--out", log.with_name(name)
            )
            result = found.pop("result")
            return found | {key: result[key] for key in ("rows", "updates_per_second")}

        parts = sorted(store.iterdir())
        held = parts[: max(1, len(parts) * held_rows // rows)]
        return {
            "convert": convert,
            "streamed": train("streamed", store, "--memory", memory),
            "held": train("held", *held, "--memory", "1TB"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--held-rows", type=int, default=10_000_000)
    parser.add_argument("--memory", default="1GB")
    parser.add_argument("--updates", type=int, default=30_000)
    arguments = parser.parse_args()
    settings = (arguments.held_rows, arguments.memory, arguments.updates)
    results, table = Results("large_log"), []
    for rows in (arguments.rows // 10, arguments.rows):
        found = results.measure(f"{(rows, *settings)}", lambda rows=rows: run(rows, *settings))
        convert, streamed, held = found["convert"], found["streamed"], found["held"]
        table.append(
            [
                f"{rows:,}",
                f"{convert['seconds']:.0f} s, {convert['peak_bytes'] / 1e9:.2f} GB",
                f"{streamed['updates_per_second']:,.0f}/s, {streamed['peak_bytes'] / 1e9:.2f} GB",
                f"{held['updates_per_second']:,.0f}/s on {held['rows']:,} rows",
                f"{streamed['updates_per_second'] / held['updates_per_second']:.0%}",
            ]
        )
    cap = f"with --memory {arguments.memory}"
    print_table(["Rows", f"Convert {cap}", f"Train {cap}", "Train in memory", "Speed kept"], table)
    print(f"Measured on {hardware()}.")


if __name__ == "__main__":
    main()
