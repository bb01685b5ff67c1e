"""`--import` brings a user's own parts to a command."""

import sys

import pytest

from backtrail.spec import user_modules
from backtrail.tables import format as formats

PARTS = """
import pandas  # The command must not hide a library from the user's code.
import pyarrow as pa

import backtrail as bt

rows = pa.table({"x": [1, 2, 3], "action": ["a", "b", "a"], "reward": [0.0, 3.0, 3.0]})
bt.register_format(
    bt.Format(
        name="ours",
        detect=lambda file: file.name.endswith(".ours"),
        read=lambda file, options: bt.Content(batches=[rows]),
    )
)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(formats, "_registered", {})
    (tmp_path / "log.ours").write_text("anything")
    (tmp_path / "code").mkdir()
    monkeypatch.setattr(user_modules, "imported", [])  # Other tests leave their own there.
    yield tmp_path
    sys.modules.pop("own_parts", None)


@pytest.mark.parametrize(
    ("file", "given"), [("own_parts.py", "own_parts"), ("code/own_parts.py", "code/own_parts.py")]
)
def test_a_module_or_file_is_imported_first(cli, folder, file, given):
    (folder / file).write_text(PARTS)
    summary = cli("inspect", "log.ours", "--import", given, "--json").json
    assert (summary["format"], summary["mean_return"]) == ("ours", 2)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("absent", "There is no module 'absent'"),
        ("no good", "Give a module's name, or a .py file"),
        ("code/json.py", "has the name of another module"),
    ],
)
def test_what_cannot_be_imported_is_a_clear_error(cli, folder, given, message):
    (folder / "code/json.py").touch()
    done = cli("inspect", "log.ours", "--import", given)
    assert done.status == 2
    assert message in done.err
