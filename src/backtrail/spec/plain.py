"""Results as plain JSON values."""

import math
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """Lists, dicts, text and finite numbers only: NaN and infinities become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
