"""Files wherever they are kept: finding, opening, fetching and storing them."""

from backtrail.logs.files.listing import distinct, find_files, list_files, natural_order
from backtrail.logs.files.locations import local_path, redact, resolve
from backtrail.logs.files.log_file import LogFile
from backtrail.logs.files.transfer import downloaded, entries, exists, uploading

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
