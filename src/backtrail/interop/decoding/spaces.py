"""Gymnasium spaces from the descriptions that Minari and RLlib store."""

import base64
import io
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from backtrail.interop.decoding.damage import Unreadable
from backtrail.interop.decoding.images import decode_image
from backtrail.interop.decoding.trees import Tree
from backtrail.interop.spaces import Leaf, map_space, space_leaves
from backtrail.spec.limits import MAX_LABELS, MAX_NESTING

_MAX_ELEMENTS = 2**24
_JPEG = b"\xff\xd8\xff"


def build_space(description: Mapping[str, Any], depth: int = 0) -> spaces.Space[Any]:
    """The space in a description by either library. They differ only in spelling."""
    if depth > MAX_NESTING:
        raise Unreadable(f"a space is nested deeper than the limit of {MAX_NESTING} levels.")
    kind = str(description.get("type") or description["space"]).lower().replace("-", "")
    if kind in ("dict", "tuple"):
        parts = description["subspaces" if "subspaces" in description else "spaces"]
        if kind == "tuple":
            return spaces.Tuple([build_space(part, depth + 1) for part in parts])
        return spaces.Dict([(key, build_space(part, depth + 1)) for key, part in parts.items()])
    if kind == "box":
        shape, dtype = _shape(description["shape"]), np.dtype(description["dtype"])
        low, high = (np.broadcast_to(_array(description[end]), shape) for end in ("low", "high"))
        return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype.type)
    if kind == "discrete":
        return spaces.Discrete(int(description["n"]), start=int(description.get("start", 0)))
    if kind == "multidiscrete":
        start = description.get("start")
        return spaces.MultiDiscrete(
            _array(description["nvec"]), start=None if start is None else _array(start)
        )
    if kind == "multibinary":
        return spaces.MultiBinary(_shape(np.ravel(description["n"])))
    if kind == "text":
        return spaces.Text(int(description["max_length"]))
    raise Unreadable(f"spaces of the kind {kind[:40]!r} are not supported.")


def category_names(space: spaces.Space[Any]) -> tuple[str, ...]:
    """The parts of an observation whose numbers name states, and so have no order."""
    return tuple(
        leaf.name("obs")
        for leaf in space_leaves(space)
        if leaf.kind == "Discrete" and leaf.space.n > 2
    )


def can_declare(space: spaces.Space[Any]) -> bool:
    """Whether every part of an action space has finite bounds, or few enough choices to list."""
    for leaf in space_leaves(space):
        if leaf.kind == "Text":
            return False
        low, high = leaf.bounds()
        most = MAX_LABELS if leaf.is_discrete else np.inf
        if not (high.astype(float) - low < most).all():
            return False
    return True


def holds(space: spaces.Space[Any], tree: Tree) -> bool:
    """Whether every row of a tree that has been `shaped` lies within the space."""
    for leaf in space_leaves(space):
        values, (low, high) = leaf.pick(tree), leaf.bounds()
        if ((values < low) | (values > high)).any():
            return False
    return True


def spell_bounds(space: Any) -> str:
    """A Box's bounds as `--normalized-actions` takes them, if all entries share the same."""
    if not space.is_bounded() or np.ptp(space.low) or np.ptp(space.high):
        return "LOW,HIGH"
    return f"{space.low.flat[0]:g},{space.high.flat[0]:g}"


def shaped(tree: Tree, space: spaces.Space[Any] | None) -> Tree:
    """Stored values in the structure and the shapes of their space, with JPEG images decoded."""
    return tree if space is None else map_space(lambda leaf: _shaped_leaf(tree, leaf), space)


def _shaped_leaf(values: Tree, leaf: Leaf) -> Tree:
    for key in leaf.path:
        # Arrow has no tuples, and keeps their parts in a struct under "0", "1" and so on.
        values = values[str(key) if isinstance(values, dict) else key]
    if leaf.kind == "Text":
        return values
    shape = leaf.space.shape
    could_be_jpeg = values.dtype == object or (values.dtype == np.uint8 and values.ndim == 2)
    if len(shape) > 1 and len(values) and could_be_jpeg and bytes(values[0][:3]) == _JPEG:
        return np.stack([decode_image(bytes(cell)).reshape(shape) for cell in values])
    if math.prod(values.shape[1:]) != math.prod(shape):
        raise Unreadable(f"it has values of shape {values.shape[1:]}, where its space has {shape}.")
    return values.reshape(len(values), *shape)


def _shape(sizes: Any) -> tuple[int, ...]:
    shape = tuple(map(int, sizes))
    if len(shape) > MAX_NESTING or not 0 < math.prod(shape) <= _MAX_ELEMENTS:
        raise Unreadable(f"a space is empty, or over the limit of {_MAX_ELEMENTS:,} numbers.")
    return shape


def _array(stored: Any) -> Any:
    if not isinstance(stored, str):
        return np.asarray(stored)
    # RLlib's spelling: base64 of zlib of a .npy file.
    content = zlib.decompressobj().decompress(base64.b64decode(stored), 8 * _MAX_ELEMENTS + 2**12)
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
