import shutil

import pytest

import backtrail as bt
from backtrail.demo import simulate


@pytest.fixture(scope="session")
def example_files(tmp_path_factory):
    """What examples take as given: the demo's log, and a policy trained on it."""
    folder = tmp_path_factory.mktemp("examples")
    bt.write_table(simulate(1000, seed=0), folder / "decisions.csv")
    logs = bt.read(
        folder / "decisions.csv", episode="user", time="sent_at", action="offer", reward="spend"
    )
    bt.train(logs, algorithm="linear", out=folder / "policy")
    return folder


@pytest.fixture
def example_folder(example_files, tmp_path, monkeypatch):
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
