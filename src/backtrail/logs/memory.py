"""How much memory reading may use."""

import os
from contextlib import suppress
from pathlib import Path

from backtrail.spec import parse_size

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ASSUMED = 8 * 10**9


def memory_budget(memory: str | int | None = None) -> int:
    """In bytes: what was asked for, or else most of what this machine or container has to spare."""
    if memory is not None:
        return parse_size(memory)
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(Path(path).read_text()))
    return int(0.7 * min(limits, default=_ASSUMED))
