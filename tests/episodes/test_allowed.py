"""Sparse allowed sets answer as the plain mask that they stand for."""

import numpy as np
import pytest

from backtrail.episodes import AllowedSets, allowed

SIZE = 300


@pytest.fixture(params=[50, 2**21], ids=["in pieces", "at once"])
def mask(request, monkeypatch):
    monkeypatch.setattr(allowed, "_ENTRIES_AT_ONCE", request.param)
    random = np.random.default_rng(0)
    sets = random.random((12, SIZE)) < random.choice([0, 0.01, 0.3, 1], (12, 1))
    return sets[random.integers(0, 12, 40)]


def test_sets_answer_as_their_mask(mask):
    sets, rows = AllowedSets.of_mask(mask), np.array([5, 0, 39, 5])
    every_row, every_action = np.indices(mask.shape)
    for ask in (
        lambda x: x[rows],
        lambda x: x[3:20],
        lambda x: x[7],
        lambda x: x[rows[:0]],
        lambda x: x[mask[:, 0]],
        lambda x: x[:, rows],
        lambda x: x[every_row, every_action],
        lambda x: x.sum(axis=0),
        lambda x: x.sum(axis=1),
        lambda x: x.any(axis=0),
        lambda x: x @ np.arange(SIZE),
        lambda x: x.take(rows, axis=0),
        lambda x: x.take(rows[:0], axis=0),
        lambda x: np.concatenate([x, mask[:3], x]),
        lambda x: np.where(x, 1, 2),
        lambda x: ~x & mask[::-1],
    ):
        assert np.array_equal(ask(sets), ask(mask))


def test_equal_sets_are_held_once_whatever_their_order_and_repeats():
    sets = AllowedSets.of(np.array([9, 4, 4, -1, 9, 4, 7]), np.array([2, 4, 1]), SIZE)
    assert sets.places.tolist() == [4, 9, 7]
    assert np.concatenate([sets, sets]).places.tolist() == [4, 9, 7]
    assert sets.take([2]).places.tolist() == [7]


def test_sets_follow_their_labels_to_other_positions(mask):
    places = np.append(np.arange(SIZE - 1)[::-1] + 6, -1)
    expected = np.pad(mask[:, -2::-1], ((0, 0), (6, 0)))
    assert np.array_equal(allowed.moved(mask, places, SIZE + 5), expected)
