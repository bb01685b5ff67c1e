"""Limits on what a file may hold. They lie above real use, and make a refusal quick."""

from backtrail.spec import LogError

MAX_CELL_BYTES = 2**30
"""One packed cell once it is unpacked, one recorded episode, or one line of batches."""
MAX_NESTING = 32
"""Levels of lists and dicts in one cell."""
MAX_ROW_BYTES = 64 * 2**20
"""One row of a CSV or JSON Lines table."""
MAX_LABELS = 100_000
"""Distinct discrete actions."""
MAX_CATEGORIES = 1_000_000
"""Distinct values of one text feature."""
FREE_EXPANSION = 256 * 2**20
"""Any compressed data may unpack to this many bytes."""
MAX_EXPANSION = 500
"""Beyond that, it may be this many times its packed size. Logs seldom reach 50."""


def check_expansion(name: str, unpacked: int, packed: int) -> None:
    """Refuse data that unpacks to far more than any real log does."""
    if unpacked > max(FREE_EXPANSION, MAX_EXPANSION * packed):
        raise LogError(
            f"{name}: unpacks to more than {MAX_EXPANSION} times its size, which is over the limit. "
            "If it really is a log, store it uncompressed."
        )
