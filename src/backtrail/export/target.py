"""Where an export may be written."""

from backtrail.spec import PolicyError
from backtrail.storage import Location


def check_target(location: Location, kind: str) -> None:
    """An export replaces an earlier one of its kind, such as ONNX, and nothing else."""
    suffix = f".{kind.lower()}"
    if location.exists() and not (location.is_file() and location.name.lower().endswith(suffix)):
        raise PolicyError(
            f"{location} exists and is no {kind} file, so it is left as it is. "
            f"Name a file such as policy{suffix}."
        )
