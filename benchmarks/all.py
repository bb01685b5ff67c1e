"""`make bench`: the speed benchmarks in turn, each in a process of its own, as one Markdown page.

Results are saved as they come, so a run resumes. Delete `benchmarks/results` to measure afresh.
"""

import argparse
import shutil
import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks.harness import DATA, hardware


class Benchmark(NamedTuple):
    title: str
    command: str
    minutes: float
    """On two cores, without the installing of peers."""
    needs_data: bool = False
    needs_program: str | None = None

    @property
    def lacking(self) -> str | None:
        if self.needs_data and not DATA.is_dir():
            return f"the real logs are not at {DATA}; BACKTRAIL_DATA names their folder"
        if self.needs_program and not shutil.which(self.needs_program):
            return f"{self.needs_program} is not installed"
        return None


MAIN = [
    Benchmark("Updates per second", "updates --repeats 2", 8, needs_data=True),
    Benchmark("Acting", "acting", 2.5, needs_data=True),
    Benchmark("Serving", "serving --seconds 3", 1, needs_program="wrk"),
    Benchmark("Choosing among candidates", "candidates", 0.5),
    Benchmark("Converting", "convert --repeats 2", 1),
]
FURTHER = [
    Benchmark("Start-up", "start_up", 2, needs_data=True),
    Benchmark("Batches", "batches", 2),
    Benchmark("Collecting", "collect", 1),
    Benchmark("Evaluating", "fast_evaluate", 2),
    Benchmark("Reading from PostgreSQL", "database", 3, needs_program="psql"),
    Benchmark("Wide tables and long cells", "wide_tables", 2),
    Benchmark("A million rows and 10,000 actions", "large_catalogue", 3),
    Benchmark("Memory", "flat_memory", 1),
    Benchmark("Larger than memory", "large_log", 5),
    Benchmark("Clusters", "cluster", 4, needs_data=True),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--further", action="store_true", help="also those that need RLlib or a large disk"
    )
    chosen = MAIN + FURTHER if parser.parse_args().further else MAIN
    for benchmark in chosen:
        if benchmark.lacking:
            print(f"Skipping {benchmark.command}: {benchmark.lacking}.", file=sys.stderr)
    chosen = [benchmark for benchmark in chosen if not benchmark.lacking]
    print(
        f"This takes about {sum(each.minutes for each in chosen):.0f} minutes on two idle cores, "
        "and a few more the first time, to install the peers.",
        file=sys.stderr,
    )
    print(f"Measured on {hardware()}.\n")
    failed = []
    for benchmark in chosen:
        print(f"### {benchmark.title}\n", flush=True)
        began, command = time.monotonic(), f"benchmarks.{benchmark.command}".split()
        if subprocess.run([sys.executable, "-m", *command]).returncode:
            failed.append(benchmark.command)
        print(f"{command[0]} took {(time.monotonic() - began) / 60:.1f} minutes.", file=sys.stderr)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
