import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import postgres as postgres_server

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("BACKTRAIL_DATA", ROOT.parent / "shared" / "data"))

# Tests share compiled programs with each other, and leave the user's own cache alone.
os.environ.setdefault("BACKTRAIL_CACHE", str(ROOT / ".jax_cache"))


@pytest.fixture(scope="session")
def data():
    """The folder of real logs, which is not part of the repository."""
    if not DATA.is_dir():
        pytest.skip(f"the real logs are not at {DATA}; BACKTRAIL_DATA names their folder")
    return DATA


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the command in this process, which saves importing JAX again."""
    from backtrail.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        status = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code or 0
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def postgres():
    """The URL of a real server, with its password. Tests share it, so name tables apart."""
    if not postgres_server.programs():
        pytest.skip("PostgreSQL is not installed")
    with postgres_server.server() as url:
        yield url
