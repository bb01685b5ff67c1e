"""Files wherever they are kept: finding, opening, fetching and storing them."""

from backtrail.storage.listing import distinct, find_files, list_files, natural_order
from backtrail.storage.locations import local_path, redact, resolve
from backtrail.storage.log_file import LogFile
from backtrail.storage.transfer import downloaded, entries, exists, uploading

__all__ = [
    "LogFile",
    "distinct",
    "downloaded",
    "entries",
    "exists",
    "find_files",
    "list_files",
    "local_path",
    "natural_order",
    "redact",
    "resolve",
    "uploading",
]
