"""Valid files, then damaged: the result is right or an error that names the file."""

import json
import os
import pickle
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backtrail.interop.decoding.damage import parsing
from backtrail.interop.decoding.pickles import unpickle
from backtrail.logs import read
from backtrail.spec import LogError
from tests.interop import samples

BATCH = ([1, 1, 1], [1, 2, 3], [False, False, True])
OBSERVATIONS = np.arange(4, dtype="f4")[:, None]
STATE = samples.episode_state("e", list(OBSERVATIONS), [0, 1, 0]) | {
    "_action_space": {"space": "discrete", "n": 2, "start": 0}
}
FLAT = {"observations": OBSERVATIONS[:3], "actions": [0, 1, 0], "rewards": [1.0, 2.0, 3.0]}
TIMELINE = [samples.timeline_row("1", step, "a") for step in range(3)]
MINARI = {"": OBSERVATIONS}

# Each makes a log with rewards 1, 2, 3 in a folder, and returns the file to damage.
MAKERS = {
    "rllib-json": lambda at: samples.write_lines(at / "log", samples.sample_batch(*BATCH, True)),
    "rllib-columns": lambda at: samples.write_columns(
        at / "log", samples.sample_batch(*BATCH), True
    ),
    "rllib-episodes": lambda at: samples.write_episodes(at / "log", STATE),
    "reagent": lambda at: samples.write_lines(at / "log", *TIMELINE),
    "d4rl": lambda at: samples.write_hdf5(at / "log", FLAT | {"terminals": [0, 0, 1]}),
    "d3rlpy": lambda at: samples.write_hdf5(
        at / "log",
        {f"{k}_0": v for k, v in FLAT.items()} | {"num_episodes": 1, "terminated_0": True},
    ),
    "minari": lambda at: samples.write_minari(at, MINARI) / "data/main_data.hdf5",
    "minari-metadata": lambda at: samples.write_minari(at, MINARI) / "data/metadata.json",
    "minari-arrow": lambda at: (
        samples.write_minari_table(at, OBSERVATIONS.tolist()) / "data/0/part-0.arrow"
    ),
}
JUNK = st.sampled_from(
    [None, True, -1, 2**62, 0.5, "", "x", [], [[]], [None], [1, "a"], {}, {"a": 1}]
)
EXAMPLES = int(os.environ.get("BACKTRAIL_DAMAGE_EXAMPLES", "20"))


def rewards_or_refusal(folder):
    try:
        return read(folder).load().reward.tolist()
    except LogError as error:
        assert str(folder) in str(error)
        return None


@pytest.fixture(scope="module", params=MAKERS)
def log(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    path = MAKERS[request.param](folder)
    assert rewards_or_refusal(folder) == [1, 2, 3]
    return folder, path, path.read_bytes()


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_a_cut_off_file_is_refused(log, data):
    folder, path, content = log
    kept = content[: data.draw(st.integers(1, len(content) - 2))]
    path.write_bytes(kept)
    # Nothing shows a cut that falls exactly between two lines.
    if not (content.startswith(b'{"mdp_id"') and b"\n" in content[len(kept) - 1 : len(kept) + 1]):
        assert rewards_or_refusal(folder) is None


@settings(max_examples=EXAMPLES)
@given(st.randoms(use_true_random=False))
def test_changed_bytes_give_rows_or_a_refusal(log, random):
    folder, path, content = log
    changed = bytearray(content)
    changed[random.choice(np.flatnonzero(changed))] ^= random.randrange(1, 256)
    path.write_bytes(changed)
    # These formats have no checksums, so a changed digit is another valid log.
    rewards = rewards_or_refusal(folder)
    assert rewards is None or len(rewards) <= 3


def replace_somewhere(value, data):
    """A copy in which one entry, at any depth, is junk or is gone."""
    if not isinstance(value, dict | list) or not value:
        return data.draw(JUNK)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    match data.draw(st.sampled_from(["descend", "replace", "remove"])):
        case "descend":
            copy[key] = replace_somewhere(copy[key], data)
        case "replace":
            copy[key] = data.draw(JUNK)
        case "remove":
            del copy[key]
    return copy


@pytest.mark.parametrize("format", ["rllib-json", "rllib-episodes", "reagent", "minari"])
@settings(max_examples=2 * EXAMPLES)
@given(st.data())
def test_wrong_values_give_rows_or_a_refusal(tmp_path_factory, format, data):
    folder = tmp_path_factory.mktemp(format)
    if format == "rllib-json":
        samples.write_lines(folder / "log", replace_somewhere(samples.sample_batch(*BATCH), data))
    elif format == "rllib-episodes":
        samples.write_episodes(folder / "log", replace_somewhere(STATE, data))
    elif format == "reagent":
        samples.write_lines(folder / "log", *TIMELINE[:2], replace_somewhere(TIMELINE[2], data))
    else:
        space = replace_somewhere(json.loads(json.dumps(samples.box(1))), data)
        samples.write_minari(folder, MINARI, space)
    rewards = rewards_or_refusal(folder)
    assert rewards is None or len(rewards) in (2, 3)


@settings(max_examples=10 * EXAMPLES)
@given(st.randoms(use_true_random=False), st.sampled_from([3, 5]))
def test_a_damaged_pickle_gives_plain_values_or_a_refusal(random, protocol):
    content = bytearray(pickle.dumps({"a": OBSERVATIONS, "b": [np.int64(1), "x"]}, protocol))
    content[random.randrange(len(content))] = random.randrange(256)
    value = None
    with suppress(LogError), parsing("cell", "a pickle"):
        value = unpickle(bytes(content))
    assert value is None or isinstance(value, dict | list | tuple | np.ndarray | str | int | float)
