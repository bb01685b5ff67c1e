"""`make bench`: every speed benchmark in turn, each in a process of its own, as one Markdown page.

Results are saved as they come. Delete `benchmarks/results` to measure afresh.
"""

import subprocess
import sys

from benchmarks.harness import DATA, hardware

SPEED = {
    "updates": "Updates per second",
    "start_up": "Start-up",
    "acting": "Acting",
    "serving": "Serving",
    "batches": "Batches",
    "collect": "Collecting",
    "fast_evaluate": "Evaluating",
    "convert": "Converting",
    "database": "Reading from PostgreSQL",
    "wide_tables": "Wide tables and long cells",
    "against_release": "Beside the latest release",
    "flat_memory": "Memory",
    "large_log": "Larger than memory",
    "cluster": "Clusters",
}


def main() -> None:
    if not DATA.is_dir():
        sys.exit("The benchmarks need the real logs at ../shared/data.")
    print(f"Measured on {hardware()}.\n")
    failed = []
    for name, title in SPEED.items():
        print(f"### {title}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
