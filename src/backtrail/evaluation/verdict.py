"""Until `auto` has moved."""

from typing import Any


def Comparison(study: Any, side: Any, baseline: Any) -> Any:
    return study.compare(side, baseline)
