import os
import pickle
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from backtrail.interop.decoding import packed
from backtrail.interop.decoding.damage import Unreadable
from backtrail.interop.decoding.pickles import unpickle
from backtrail.logs import read
from backtrail.spec import LogError
from tests.interop.samples import pack, sample_batch, write_lines

DTYPES = st.sampled_from(["<f4", ">f8", "<f2", "<i8", "|u1", "|b1", "<U3"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=3, max_side=3))
LEAVES = st.one_of(
    ARRAYS,
    ARRAYS.map(np.transpose),
    ARRAYS.map(lambda array: np.atleast_1d(array)[::-1]),
    st.floats().map(np.float64),
    st.integers() | st.floats() | st.booleans() | st.none() | st.text(max_size=3),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3).map(OrderedDict)
    ),
    max_leaves=6,
)


@given(VALUES, st.sampled_from([3, 4, 5]))
def test_values_come_out_as_they_went_in(value, protocol):
    np.testing.assert_equal(unpickle(pickle.dumps(value, protocol)), value)


def test_an_array_of_objects_is_a_list():
    value = np.array([[{"a": 1}, None], ["x", 2.5]], object)
    assert unpickle(pickle.dumps(value, 5)) == value.tolist()


@pytest.mark.parametrize("varying", [False, True])
def test_many_cells_are_stacked_whether_or_not_they_share_a_layout(varying, monkeypatch):
    calls = []
    monkeypatch.setattr(packed, "unpickle", lambda data: calls.append(1) or unpickle(data))
    cells = [
        {"v": np.full((1, 2), i, "f4"), "t": (np.int64(-i), 3 + i * varying)} for i in range(1, 5)
    ]
    stacked = packed.unpickle_all([pickle.dumps(cell, 5) for cell in cells])
    assert stacked["v"].tolist() == [[[i, i]] for i in range(1, 5)]
    assert stacked["t"][0].tolist() == [-1, -2, -3, -4]
    assert stacked["t"][1].tolist() == ([4, 5, 6, 7] if varying else [3] * 4)
    assert len(calls) == (4 if varying else 1)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (b"}N" + b"\x85" * 10_000 + b"Ns", "key that is neither"),
        (b"}(K\x01N)\x94Nh\x00Nu", "key that is neither"),
        (b"Nr\x00\x00\x01\x00", "skip numbers"),
        (b"\x8f", "opcode EMPTY_SET"),
        (b"\x82\x01", "opcode EXT1"),
        (b"cnumpy\ndtype\n)\x81", "opcode NEWOBJ"),
        (b"cnumpy\ndtype\n\x8c\x02V8\x85R", "array of type 'V8'"),
        (b"cnumpy\nload\n", "names 'numpy.load'"),
        (b"C\x01x", "something else"),
    ],
)
def test_what_a_pickle_may_not_hold(program, words):
    with pytest.raises(ValueError, match=words):
        unpickle(b"\x80\x05" + program + b".")


def test_a_pickle_cannot_change_how_the_next_is_read():
    names_function = b"\x80\x05cnumpy.core.numeric\n_frombuffer\n"
    with pytest.raises(Unreadable, match="something else"):
        unpickle(names_function + b"N}\x8c\x0c__defaults__)s\x86b.")
    assert unpickle(pickle.dumps(np.arange(3), 5)).tolist() == [0, 1, 2]


def test_a_cell_cannot_call_a_function(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    good = sample_batch([1], [1], [False], packed=True)
    path = write_lines(tmp_path / "log.json", good, good | {"obs": pack(MakesFolder())})
    with pytest.raises(LogError, match=r"log.json, line 2, column 'obs': .*names '\w+.mkdir'"):
        read(path)
    assert not (tmp_path / "made").exists()


def test_limits_on_nesting_and_size(monkeypatch):
    deep, wide, endless = [], [0], []
    for _ in range(40):
        deep = [deep]
    for _ in range(30):
        wide = [wide, wide]
    endless.append(endless)
    for value, limit in ((deep, "nested deeper"), (endless, "nested deeper"), (wide, "size limit")):
        with pytest.raises(Unreadable, match=limit):
            unpickle(pickle.dumps(value, 5))
    monkeypatch.setattr(packed, "MAX_CELL_BYTES", 10_000)
    assert unpickle(packed.inflate(pack(np.arange(1000.0)))).sum() == 499_500
    with pytest.raises(Unreadable, match="limit of 10,000 bytes"):
        packed.inflate(pack(np.zeros(2000)))
