"""Whatever goes wrong while a file is parsed becomes one error that names the place."""

import pickle
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from backtrail.spec import BacktrailError, LogError, RunError

# A damaged file can put a value of any type anywhere, and each library fails in its own way.
_SYMPTOMS = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError, EOFError,
    RuntimeError, MemoryError, AssertionError, struct.error, zlib.error, pa.ArrowException,
    pickle.UnpicklingError, SyntaxError,
)  # fmt: skip


class Unreadable(ValueError):
    """A fault described in the user's terms, by code that does not know which file it is in."""


@contextmanager
def parsing(where: str, what: str) -> Iterator[None]:
    """Report failures in the block as faults of `where`, which should have held `what`."""
    try:
        yield
    except (BacktrailError, RunError):
        raise
    except Unreadable as error:
        raise LogError(f"{where}: {error}") from None
    except _SYMPTOMS as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        detail = " ".join((detail or type(error).__name__).split())[:300]
        raise LogError(
            f"{where}: cannot be read as {what}; it is cut off or damaged ({detail}). "
            "Replace the file or leave it out."
        ) from error
