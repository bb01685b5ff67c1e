"""The actions that each row allows: a mask where labels are few, and sets where they are many."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from backtrail.episodes.hashing import Hashes, mix

FEW_LABELS = 256
"""Up to this many, allowed actions are held as a mask of shape (rows, labels)."""
_ENTRIES_AT_ONCE = 2**21

Integers = NDArray[np.integer[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class AllowedSets(NDArrayOperatorsMixin):
    """A mask of shape (rows, size) that holds each distinct set of actions once.

    `allowed[rows]` is the plain mask of some rows, and `allowed[rows, actions]` one flag for each
    pair. `take`, `sum`, `any`, `@` and `np.concatenate` never make the whole mask; all else does.
    """

    size: int
    of_row: Integers
    """The number of each row's set."""
    offsets: Integers
    """Set s is `places[offsets[s]:offsets[s + 1]]`, in ascending order."""
    places: Integers
    hashes: Hashes
    """Of each set, so that equal ones are found without comparing them."""

    ndim = 2
    dtype = np.dtype(bool)

    @classmethod
    def of(cls, places: Integers, lengths: Integers, size: int) -> "AllowedSets":
        """Each row's positions in turn, in any order. Repeats and -1 are passed over."""
        starts = _offsets(lengths)
        return cls.joined(
            [
                cls._of_few(places[starts[first] : starts[end]], lengths[first:end], size)
                for first, end in _runs(starts)
            ]
        )

    @classmethod
    def _of_few(cls, places: Integers, lengths: Integers, size: int) -> "AllowedSets":
        starts = np.arange(len(lengths) + 1) * size
        cells = (np.repeat(starts[:-1], lengths) + places)[places >= 0]
        if (cells[1:] <= cells[:-1]).any():
            cells.sort()
            cells = cells[np.append(True, cells[1:] > cells[:-1])]
        offsets = np.searchsorted(cells, starts)
        cells -= np.repeat(starts[:-1], np.diff(offsets))
        hashes = _sums(mix(np.arange(size))[cells], offsets)
        narrow: Any = cells.astype(np.uint16 if size <= 2**16 else np.int32)
        return cls(size, np.arange(len(lengths), dtype=np.int32), offsets, narrow, hashes)._once()

    @classmethod
    def of_mask(cls, mask: "Allowed") -> "AllowedSets":
        if isinstance(mask, AllowedSets):
            return mask
        return cls.of(np.nonzero(mask)[1], mask.sum(axis=1), mask.shape[1])

    @classmethod
    def joined(cls, parts: Sequence["AllowedSets"]) -> "AllowedSets":
        if len(parts) == 1:
            return parts[0]
        before = _offsets(np.array([len(part.hashes) for part in parts])).astype(np.int32)
        return cls(
            parts[0].size,
            np.concatenate([x.of_row + n for x, n in zip(parts, before, strict=False)]),
            _offsets(np.concatenate([np.diff(part.offsets) for part in parts])),
            np.concatenate([part.places for part in parts]),
            np.concatenate([part.hashes for part in parts]),
        )._once()

    def _once(self) -> "AllowedSets":
        _, firsts, numbers = np.unique(self.hashes, return_index=True, return_inverse=True)
        if len(firsts) == len(self.hashes):
            return self
        return replace(self, of_row=firsts[numbers][self.of_row]).take(slice(None))

    def __len__(self) -> int:
        return len(self.of_row)

    def __repr__(self) -> str:
        return (
            f"<AllowedSets: {len(self):,} rows, {len(self.hashes):,} sets of {self.size:,} labels>"
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.size

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.of_row, self.offsets, self.places, self.hashes))

    def take(self, rows: Any, axis: int = 0) -> "AllowedSets":
        """These rows, with only the sets that they use."""
        used, of_row = np.unique(self.of_row[rows], return_inverse=True)
        offsets = _offsets(self.offsets[used + 1] - self.offsets[used])
        places = np.concatenate([self._members(used[start:stop]) for start, stop in _runs(offsets)])
        return AllowedSets(self.size, of_row.astype(np.int32), offsets, places, self.hashes[used])

    def _members(self, sets: Integers) -> Integers:
        starts, stops = self.offsets[sets], self.offsets[sets + 1]
        if len(sets) and (starts[1:] == stops[:-1]).all():
            return self.places[starts[0] : stops[-1]]
        ends = np.cumsum(stops - starts)
        shifts = np.repeat(stops - ends, stops - starts)
        return np.asarray(self.places[np.arange(len(shifts)) + shifts])

    def entries(self) -> tuple[Integers, Integers]:
        """Each row's positions in turn, and how many each row has."""
        return self._members(self.of_row), self.sum(axis=1)

    def moved(self, places: Integers, size: int) -> "AllowedSets":
        """Among `size` labels, of which `places` gives the position of each present one, or -1."""
        sets = AllowedSets.of(places[self.places], np.diff(self.offsets), size)
        return replace(sets, of_row=sets.of_row[self.of_row])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            rows, actions = index
            if isinstance(rows, slice) or isinstance(actions, slice) or actions is None:
                return self[rows][..., actions]
            return self._has(*np.broadcast_arrays(self.of_row[rows], actions))
        used, of_row = np.unique(self.of_row[index], return_inverse=True)
        masks = np.zeros((len(used), self.size), bool)
        lengths = self.offsets[used + 1] - self.offsets[used]
        masks[np.repeat(np.arange(len(used)), lengths), self._members(used)] = True
        return masks[of_row.reshape(np.shape(self.of_row[index]))]

    def _has(self, sets: Integers, actions: Integers) -> Any:
        """A binary search within each set, for all pairs at once."""
        found, stops = self.offsets[sets], self.offsets[sets + 1]
        if not len(self.places):
            return np.zeros(sets.shape, bool)
        for power in reversed(range(int(np.max(stops - found, initial=0)).bit_length())):
            ahead = found + 2**power
            found = np.where(
                (ahead < stops) & (self.places.take(ahead, mode="clip") <= actions), ahead, found
            )
        return (found < stops) & (self.places.take(found, mode="clip") == actions)

    def sum(self, axis: int | None = None) -> Any:
        if axis != 0:
            by_row = np.diff(self.offsets)[self.of_row]
            return by_row.sum() if axis is None else by_row
        uses, by_label = np.bincount(self.of_row, minlength=len(self.hashes)), np.zeros(self.size)
        for start, stop in _runs(self.offsets):
            edges = self.offsets[start : stop + 1]
            weights = np.repeat(uses[start:stop], np.diff(edges))
            by_label += np.bincount(self.places[edges[0] : edges[-1]], weights, self.size)
        return by_label.astype(np.int64)

    def any(self, axis: int | None = None) -> Any:
        return self.sum(axis) > 0

    def __matmul__(self, values: Any) -> Any:
        """For each row, the sum of its actions' values."""
        sums = []
        for start, stop in _runs(self.offsets):
            edges = self.offsets[start : stop + 1]
            sums.append(_sums(values[self.places[edges[0] : edges[-1]]], edges - edges[0]))
        return np.concatenate(sums)[self.of_row]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_plain, inputs), **options)

    def __array_function__(self, function: Any, _: Any, inputs: Any, options: Any) -> Any:
        if function is np.concatenate and not (inputs[1:] or options):
            return AllowedSets.joined([AllowedSets.of_mask(part) for part in inputs[0]])
        return function(*map(_plain, inputs), **{k: _plain(v) for k, v in options.items()})


Allowed = NDArray[np.bool_] | AllowedSets


def allowed_of(places: Integers, lengths: Integers, size: int) -> Allowed:
    """From each row's positions in turn, in which -1 is passed over."""
    if size > FEW_LABELS:
        return AllowedSets.of(places, lengths, size)
    mask = np.zeros((len(lengths), size + 1), bool)
    mask[np.repeat(np.arange(len(lengths)), lengths), places] = True
    return np.ascontiguousarray(mask[:, :-1])


def moved(allowed: Allowed, places: Integers, size: int) -> Allowed:
    """Among `size` labels, of which `places` gives the position of each present one, or -1."""
    if max(size, allowed.shape[1]) > FEW_LABELS:
        sets = AllowedSets.of_mask(allowed).moved(places, size)
        return sets if size > FEW_LABELS else np.asarray(sets)
    wider = np.zeros((len(allowed), size), bool)
    wider[:, places[places >= 0]] = allowed[:, places >= 0]
    return wider


def either(is_first: NDArray[np.bool_], first: Allowed, second: Allowed) -> Allowed:
    """Row by row."""
    rows = np.arange(len(is_first))
    both: Allowed = np.concatenate([first, second])
    return both.take(np.where(is_first, rows, rows + len(rows)), axis=0)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return np.asarray(value) if isinstance(value, AllowedSets) else value


def _offsets(lengths: Integers) -> Integers:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _runs(offsets: Integers) -> list[tuple[int, int]]:
    """Ranges of sets, at least one, each with few enough entries to work on at once."""
    cuts = np.searchsorted(offsets, np.arange(_ENTRIES_AT_ONCE, offsets[-1], _ENTRIES_AT_ONCE))
    return list(pairwise(sorted({0, *cuts.tolist(), len(offsets) - 1}))) or [(0, 0)]


def _sums(values: NDArray[Any], offsets: Integers) -> NDArray[Any]:
    values = values.astype(np.int64) if values.dtype == bool else values
    sums, is_filled = (
        np.zeros((len(offsets) - 1, *values.shape[1:]), values.dtype),
        np.diff(offsets) > 0,
    )
    sums[is_filled] = np.add.reduceat(values, offsets[:-1][is_filled])
    return sums
