"""Vectorised 64-bit hashes. Splits and stored policies depend on them, so they never change."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_FNV_PRIME = 0x100000001B3
_FEW = 40
"""For so few strings, a plain loop over their bytes is quicker than one NumPy step per byte."""


def mix(values: Any, salt: Any = 0) -> Hashes:
    """Hash whole numbers, or chain two hashes, with the SplitMix64 finaliser."""
    with np.errstate(over="ignore"):
        x = np.asarray(values).astype(np.uint64)
        x = x + (np.asarray(salt).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return np.asarray(x ^ (x >> np.uint64(31)))


def hash_bytes(data: NDArray[np.uint8], offsets: NDArray[Any]) -> Hashes:
    """Hash strings laid out as Arrow holds them: string i is `data[offsets[i]:offsets[i + 1]]`."""
    starts, lengths = offsets[:-1], np.diff(offsets)
    hashes = np.full(len(starts), 0xCBF29CE484222325, np.uint64)
    active = np.arange(len(starts))
    position = 0
    while len(active := active[lengths[active] > position]) > _FEW:
        hashes[active] = (hashes[active] ^ data[starts[active] + position]) * np.uint64(_FNV_PRIME)
        position += 1
    for string in active:
        value = int(hashes[string])
        for byte in data[starts[string] + position : offsets[string + 1]].tobytes():
            value = ((value ^ byte) * _FNV_PRIME) & (2**64 - 1)
        hashes[string] = value
    return mix(hashes)


def hash_text(values: Any) -> Hashes:
    """Hash values by their UTF-8 text, so that the key 7 and the key "7" are one."""
    encoded = [str(value).encode() for value in values]
    offsets = np.concatenate([[0], np.cumsum([len(text) for text in encoded], dtype=np.int64)])
    return hash_bytes(np.frombuffer(b"".join(encoded), np.uint8), offsets)


def unit_interval(hashes: Hashes, seed: int = 0) -> NDArray[np.float64]:
    """Each hash's place in 0..1, independent from seed to seed."""
    return (mix(hashes, mix(seed)) >> np.uint64(11)) / float(2**53)
