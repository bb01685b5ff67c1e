"""The episode store: Parquet files of sorted rows, whose row groups hold whole episodes."""

from backtrail.logs.store.layout import VERSION, Header
from backtrail.logs.store.reader import Store
from backtrail.logs.store.writer import StoreWriter, check_writable, write_part, write_store

__all__ = [
    "VERSION",
    "Header",
    "Store",
    "StoreWriter",
    "check_writable",
    "write_part",
    "write_store",
]
