"""`backtrail.read`, which leaves a Ray dataset's rows to its cluster."""

from functools import wraps
from typing import Any

from backtrail import logs


@wraps(logs.read)
def read(source: Any, **options: Any) -> logs.Logs:
    if not _is_dataset(source):
        return logs.read(source, **options)
    from backtrail.cluster.reading import read_dataset

    return read_dataset(source, **options)


def _is_dataset(source: Any) -> bool:
    """Known by its module, so that Ray is not imported to ask."""
    return type(source).__module__.startswith("ray.data") and hasattr(source, "materialize")
