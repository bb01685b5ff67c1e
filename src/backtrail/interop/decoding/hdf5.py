"""HDF5 files, read without following them to other files or to sizes that they cannot hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from backtrail.interop.decoding.damage import Unreadable, parsing
from backtrail.interop.decoding.trees import Tree
from backtrail.spec.limits import MAX_NESTING, check_expansion
from backtrail.storage import LogFile, natural_order

_MAGIC = b"\x89HDF\r\n\x1a\n"
_TUPLE_PART = "_index_"


@contextmanager
def opened(file: LogFile, what: str) -> Iterator[Any]:
    import h5py

    with parsing(file.name, what), h5py.File(file.local(), "r", locking=False) as root:
        yield root


def is_hdf5(file: LogFile) -> bool:
    return file.head(len(_MAGIC)) == _MAGIC


def has_any(file: LogFile, *names: str) -> bool:
    """Whether this is an HDF5 file with one of these names at its root."""
    if not is_hdf5(file):
        return False
    with opened(file, "HDF5") as root:
        return any(root.id.links.exists(name.encode()) for name in names)


def child(group: Any, name: str, file: LogFile) -> Any:
    """A group or data set, which must lie within the file."""
    import h5py

    if not group.id.links.exists(name.encode()):
        raise Unreadable(f"it has no {group.name.rstrip('/')}/{name}, so it is incomplete.")
    inside = group.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD
    node = group[name] if inside else None
    if isinstance(node, h5py.Dataset):
        inside = not node.is_virtual and not node.external
        check_expansion(file.name, node.nbytes, file.local().stat().st_size)
    if not inside:
        raise Unreadable(
            f"{name!r} is a link. Links are not followed: copy its data into the file."
        )
    return node


def arrays(group: Any, name: str, file: LogFile, depth: int = 0) -> Tree:
    """The data sets under a name as a tree, not yet read."""
    node = child(group, name, file)
    if hasattr(node, "shape"):
        return node
    if depth > MAX_NESTING:
        raise Unreadable(f"{name!r} is nested deeper than the limit of {MAX_NESTING} levels.")
    parts = {key: arrays(node, key, file, depth + 1) for key in sorted(node, key=natural_order)}
    if parts and all(key.startswith(_TUPLE_PART) for key in parts):
        return tuple(parts.values())
    return parts


def load(dataset: Any, rows: Any = slice(None)) -> Any:
    """Rows of a data set as an array, with text decoded."""
    import h5py

    is_text = isinstance(dataset, h5py.Dataset) and h5py.check_string_dtype(dataset.dtype)
    return (dataset.asstr() if is_text else dataset)[rows]


def per_row(dataset: Any, rows: int) -> Any:
    """A data set of one number per row, which may be stored as a column."""
    if dataset.shape not in ((rows,), (rows, 1)):
        raise Unreadable(
            f"{dataset.name} has the shape {dataset.shape}, but there are {rows} rows."
        )
    return np.asarray(dataset[()]).reshape(rows)
