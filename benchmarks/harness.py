"""What the benchmarks share: peers' environments, saved results and the machine's description."""

import json
import os
import platform
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from backtrail.spec.plain import plain
from backtrail.storage.atomic import write_atomically

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("BACKTRAIL_DATA", ROOT.parent / "shared" / "data"))
RESULTS = Path(os.environ.get("BACKTRAIL_RESULTS", ROOT / "benchmarks" / "results"))
PEERS = Path(os.environ.get("BACKTRAIL_PEERS", ROOT.parent / "peers"))
LOOPBACK_ONLY = ROOT / "scripts" / "loopback-only"

RELEASE = "efc5d08"

# Torch goes first, or a peer's open range picks a build of several gigabytes.
_TORCH = ["torch==2.13.0"]
_PEER_INSTALLS = {
    "d3rlpy": [_TORCH, ["d3rlpy==2.8.1", "pyarrow"]],
    "econml": [["econml", "lightgbm", "pandas", "pyarrow"]],
    "rllib": [_TORCH, ["ray[rllib]==2.61.0", "minari[hdf5,arrow]==0.5.4", "pillow"]],
    "vw": [["vowpalwabbit==9.11.9", "numpy"]],
}


def peer_python(peer: str) -> Path:
    """The Python of a peer's own environment, which is made on first use."""
    python, ready = PEERS / peer / "bin" / "python", PEERS / peer / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS / peer], check=True)
        for packages in _PEER_INSTALLS[peer]:
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        ready.touch()
    return python


def release_python() -> Path:
    """A Python that imports the latest release of backtrail, and this environment's libraries.

    The release's own files, its benchmarks among them, are in `PEERS / RELEASE`.
    """
    folder = PEERS / RELEASE
    python = folder / "python"
    if not python.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        source, own = shlex.quote(str(folder / "src")), shlex.quote(sys.executable)
        python.write_text(f'#!/bin/sh\nPYTHONPATH={source} exec {own} "$@"\n')
        python.chmod(0o755)
    return python


def run_json(command: Sequence[object], **options: Any) -> Any:
    """Run a command whose last line that starts with a brace is its result."""
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, **options
    )
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    return json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1])


def run_peer(peer: str, script: str, *arguments: object) -> Any:
    """Run `benchmarks/peers/<script>` in a peer's environment. RLlib gets no network but loopback."""
    guard = [LOOPBACK_ONLY] if peer == "rllib" else []
    return run_json([*guard, peer_python(peer), ROOT / "benchmarks" / "peers" / script, *arguments])


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Results:
    """Measurements saved as they are made, so that an interrupted benchmark resumes."""

    def __init__(self, name: str) -> None:
        self.path = RESULTS / f"{name}.json"
        self.values = self._saved()

    def _saved(self) -> dict[str, Any]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def measure(self, key: str, work: Callable[[], Any]) -> Any:
        """The saved value of `key`, or else what `work` returns."""
        if key not in self.values:
            value = plain(work())
            # Another process may be measuring other keys.
            self.values = self.values | self._saved() | {key: value}
            write_atomically(self.path, json.dumps(self.values, indent=1))
            print(f"{key}: {str(self.values[key])[:200]}", file=sys.stderr, flush=True)
        return self.values[key]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    names = (
        [line for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    processor = names[0].split(":")[1].strip() if names else platform.machine()
    return f"{os.cpu_count()} cores of {processor}, Python {platform.python_version()}"
