import os
from typing import ClassVar

import pytest
import typer
from typer.testing import CliRunner

from backtrail.cli.flags import with_flags
from backtrail.spec import (
    Frozen,
    OptionError,
    ReadOptions,
    TrainOptions,
    parse_duration,
    parse_size,
)
from backtrail.storage.atomic import atomic_path


class Options(Frozen):
    renamed: ClassVar = {"steps": "updates"}
    updates: int = 1


def test_a_renamed_argument_or_key_works_and_names_its_replacement():
    with pytest.warns(FutureWarning, match="use 'updates'"):
        assert Options.parse({"steps": 5}).updates == 5


def test_a_renamed_flag_works_and_is_hidden():
    app, seen = typer.Typer(), []

    @app.command()
    @with_flags("options", Options, "Options")
    def command(options: Options):
        seen.append(options.updates)

    with pytest.warns(FutureWarning, match="use 'updates'"):
        CliRunner().invoke(app, ["--steps", "5"])
    assert seen == [5]
    assert "steps" not in CliRunner().invoke(app, ["--help"]).output


@pytest.mark.parametrize(
    ("options", "values", "message"),
    [
        (TrainOptions, {"udpates": 1}, "Did you mean 'updates'"),
        (TrainOptions, {"gamma": "1.5"}, "gamma cannot be '1.5'"),
        (TrainOptions, {"gamma": "nan"}, "gamma cannot be 'nan'"),
        (TrainOptions, {"hidden": "64,0"}, "hidden cannot be '0'"),
        (TrainOptions, {"memory": "lots"}, "like 500MB"),
        (ReadOptions, {"ends": "terminted"}, "Did you mean 'terminated'"),
        (ReadOptions, {"idle": "two weeks"}, "like 30s"),
    ],
)
def test_a_wrong_option_says_what_to_write(options, values, message):
    with pytest.raises(OptionError, match=message):
        options.parse(values)


def test_credentials_are_neither_saved_nor_printed():
    options = ReadOptions.parse({"storage_option": ["secret_key=hunter2"]})
    assert options.storage_option == {"secret_key": "hunter2"}
    assert "hunter2" not in options.model_dump_json() + repr(options)


def test_units():
    assert (parse_duration("14d"), parse_duration("1.5h")) == (1_209_600, 5400)
    assert (parse_size("1GB"), parse_size("2MiB")) == (10**9, 2 * 2**20)


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    def write(name, fail=False):
        with atomic_path(tmp_path / "folder") as draft:
            draft.mkdir()
            (draft / name).touch()
            if fail:
                raise OSError("disk full")

    write("first")
    with pytest.raises(OSError, match="disk full"):
        write("second", fail=True)
    assert os.listdir(tmp_path / "folder") == ["first"]
    write("third")
    assert os.listdir(tmp_path / "folder") == ["third"]
    assert os.listdir(tmp_path) == ["folder"]
