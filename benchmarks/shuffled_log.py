"""A large log for the reading benchmarks, and a way to measure a command's time and memory."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FEATURES, STEPS = 20, 10
_ROWS_PER_FILE = 1_000_000


def write_shuffled_log(folder: Path, rows: int) -> None:
    """Episodes of ten rows with 20 float32 features, scattered over all files at random."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    places = rng.permutation(rows)
    for number, start in enumerate(range(0, rows, _ROWS_PER_FILE)):
        episode, step = np.divmod(places[start : start + _ROWS_PER_FILE], STEPS)
        features = rng.standard_normal((FEATURES, len(step)), np.float32)
        action = rng.integers(0, 4, len(step))
        columns = {"episode": episode, "time": step}
        columns |= {f"x{place}": values for place, values in enumerate(features)}
        columns |= {
            "action": action,
            "reward": features[action, np.arange(len(step))] + rng.standard_normal(len(step)),
            "terminated": step == STEPS - 1,
        }
        pq.write_table(
            pa.table(columns), folder / f"part-{number:05}.parquet", use_dictionary=False
        )


def measure(*arguments: object, python: object = sys.executable) -> dict[str, Any]:
    """Run Python in a process of its own. Gives its time, its peak resident size and its JSON."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        # A child's peak starts at its parent's, so a small process stands between the two.
        command = [sys.executable, "-c", _MEASURE, *map(str, (python, *arguments))]
        status = subprocess.run(command, stdout=output, stderr=errors).returncode
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{arguments} failed:\n{errors.read().decode()[-4000:]}")
        *printed, usage = output.read().decode().splitlines()
    result = json.loads(printed[-1]) if printed else {}
    return {"seconds": seconds, **json.loads(usage), "result": result}


_MEASURE = """
import json, resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps({"peak_bytes": peak, "cpu_seconds": used.ru_utime + used.ru_stime}))
sys.exit(status)
"""
