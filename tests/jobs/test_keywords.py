"""What an editor and `help` show of `train` and `evaluate`."""

import inspect

import pytest

import backtrail as bt
from backtrail import evaluation
from backtrail.spec import TrainOptions


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_train_names_every_option_with_a_type():
    shown = keywords(bt.train)
    own = {"out", "start", "resume", "transforms", "callbacks", "progress", "storage_options"}
    assert shown.keys() == TrainOptions.model_fields.keys() | own
    assert all(each.annotation is not each.empty for each in shown.values())


def test_evaluate_names_every_option_with_its_default():
    inner = keywords(evaluation.evaluate)
    expected = {
        name: inner[name].default for name in inner.keys() - {"executor", "names", "acting_rule"}
    }
    shown = {name: each.default for name, each in keywords(bt.evaluate).items()}
    assert shown == expected | {"ray": None, "workers": None}


def test_a_mistyped_option_of_evaluate_gets_a_hint():
    with pytest.raises(bt.BacktrailError, match="Did you mean 'horizon'"):
        bt.evaluate("uniform", "log.csv", horizn=3)
