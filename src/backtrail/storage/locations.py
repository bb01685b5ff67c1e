"""Goes once its callers use `storage.Location`."""

from backtrail.storage.clouds import StorageOptions
from backtrail.storage.location import AnyPath as Location
from backtrail.storage.transfer import storage_errors

__all__ = ["Location", "StorageOptions", "storage_errors"]
