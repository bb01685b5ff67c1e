"""Files wherever they are kept: finding, opening, fetching and storing them."""

from backtrail.storage.clouds import StorageOptions
from backtrail.storage.listing import distinct, find_files, list_files, natural_order
from backtrail.storage.location import AnyPath, Location
from backtrail.storage.log_file import LogFile
from backtrail.storage.urls import without_password

__all__ = [
    "AnyPath",
    "Location",
    "LogFile",
    "StorageOptions",
    "distinct",
    "find_files",
    "list_files",
    "natural_order",
    "without_password",
]
