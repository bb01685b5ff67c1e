"""The tutorial's commands run on the real file, and print what the page says, to within rounding."""

import re
import shlex
import shutil
from pathlib import Path

import duckdb
import pytest

import backtrail as bt

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")
NUMBER = re.compile(r"-?\d+\.\d+")


def is_like(quoted, printed):
    """The same words, and numbers that differ by less than a tenth of their intervals."""
    words, numbers = (
        [NUMBER.sub("", line).split() for line in (quoted, printed)],
        [[float(x) for x in NUMBER.findall(line)] for line in (quoted, printed)],
    )
    return words[0] == words[1] and numbers[1] == pytest.approx(numbers[0], abs=0.001)


def test_the_tutorial_takes_hillstroms_file_to_sql(data, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(data / "trials" / "hillstrom.csv.gz", tmp_path)
    for block in re.findall(r"^```console\n\$ (.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        command, *quoted = block.replace("\\\n", " ").splitlines()
        done = cli(*shlex.split(command)[1:])
        assert done.status == 0, done.err
        printed = (done.out + done.err).splitlines()
        for line in quoted:
            assert any(is_like(line, each) for each in printed), f"{line}\n{done.out}"

    database = duckdb.connect()
    database.execute("CREATE TABLE rows AS SELECT * EXCLUDE (segment) FROM 'hillstrom.csv.gz'")
    chosen = database.sql(Path("mailing.sql").read_text()).to_arrow_table()["segment"].to_pylist()
    assert (
        chosen
        == bt.load("mailing").act(database.table("rows").to_arrow_table())["segment"].to_pylist()
    )
    assert 0.57 < 1 - chosen.count("No E-Mail") / len(chosen) <= 0.6
    assert "Better: use this policy" in Path("report.html").read_text(encoding="utf-8")
