"""RLlib's packed cells: base64 of an LZ4 frame of a pickle, or a bare pickle."""

from binascii import a2b_base64
from collections.abc import Sequence
from typing import Any

import lz4.frame
import numpy as np

from backtrail.interop.decoding.damage import Unreadable
from backtrail.interop.decoding.pickles import unpickle
from backtrail.interop.decoding.trees import Tree, map_leaves, stack
from backtrail.spec.limits import MAX_CELL_BYTES

PACKED_PREFIX = "BCJNG"

_LZ4_MAX_RATIO = 255


def is_packed(cell: object) -> bool:
    if isinstance(cell, bytes):
        return cell.startswith(PACKED_PREFIX.encode())
    return isinstance(cell, str) and cell.startswith(PACKED_PREFIX)


def inflate(cell: str | bytes) -> bytes:
    """The pickle inside a packed cell."""
    frame = a2b_base64(cell, strict_mode=True)
    declared = lz4.frame.get_frame_info(frame)["content_size"]
    if declared > MAX_CELL_BYTES:
        raise _too_large()
    if len(frame) * _LZ4_MAX_RATIO <= MAX_CELL_BYTES:
        return lz4.frame.decompress(frame)  # type: ignore[no-any-return]
    decompressor = lz4.frame.LZ4FrameDecompressor()
    content: bytes = decompressor.decompress(frame, max_length=declared or MAX_CELL_BYTES)
    if len(content) == MAX_CELL_BYTES:
        raise _too_large()
    return content


def unpickle_all(pickles: Sequence[bytes]) -> Tree:
    """The values of many pickles, stacked along a new first axis.

    Cells of one column seldom differ but in their arrays' bytes. Then only the first is
    unpickled, and the arrays of all are cut out together.
    """
    first = unpickle(pickles[0])
    if len(set(map(len, pickles))) == 1:
        cells = np.frombuffer(b"".join(pickles), np.uint8).reshape(len(pickles), -1)
        origin = np.frombuffer(pickles[0], np.uint8).ctypes.data
        fixed = np.ones(cells.shape[1], bool)

        def cut(leaf: Any) -> Any:
            start = leaf.ctypes.data - origin if isinstance(leaf, np.ndarray) else -1
            if not 0 <= start < len(fixed) or not leaf.size or not leaf.flags.c_contiguous:
                return stack([leaf] * len(cells))
            fixed[start : start + leaf.nbytes] = False
            content = np.ascontiguousarray(cells[:, start : start + leaf.nbytes])
            return content.view(leaf.dtype).reshape(len(cells), *leaf.shape)

        stacked = map_leaves(cut, first)
        if (cells[:, fixed] == cells[0, fixed]).all():
            return stacked
    return stack([first, *map(unpickle, pickles[1:])])


def _too_large() -> Unreadable:
    return Unreadable(f"a packed cell unpacks to more than the limit of {MAX_CELL_BYTES:,} bytes.")
