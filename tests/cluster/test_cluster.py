"""Everything that starts Ray runs in one process of `scenarios`, with no network but loopback."""

import json
import os
import select
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from backtrail import cluster
from backtrail.spec import OptionError
from tests.cluster.scenarios import NAMES

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK_ONLY = ROOT / "scripts" / "loopback-only"
PATIENCE = 600


@pytest.fixture(scope="module")
def scenarios():
    if not find_spec("ray"):
        pytest.skip("Ray is not installed")
    trial = subprocess.run([LOOPBACK_ONLY, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"no network namespace can be made here: {trial.stderr.strip()}")
    process = subprocess.Popen(
        [LOOPBACK_ONLY, sys.executable, "-m", "tests.cluster.scenarios"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    try:
        yield process
        process.communicate(timeout=60)
    finally:
        process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_on_ray(scenarios, name):
    print(name, file=scenarios.stdin, flush=True)
    if not select.select([scenarios.stdout], [], [], PATIENCE)[0]:
        scenarios.kill()
        pytest.fail(f"no answer in {PATIENCE} seconds")
    if failure := json.loads(scenarios.stdout.readline()):
        pytest.fail(failure, pytrace=False)


def test_workers_need_a_cluster():
    with pytest.raises(OptionError, match="Add --ray local"):
        cluster.optional(None, 2).__enter__()


def test_one_machine_does_not_import_ray():
    code = (
        "import sys, backtrail as bt, backtrail.cluster as cluster\n"
        "with cluster.optional(None) as machine:\n"
        "    machine.read({'x': [1, 2], 'action': [0, 1], 'reward': [0, 1]})\n"
        "sys.exit('ray' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
