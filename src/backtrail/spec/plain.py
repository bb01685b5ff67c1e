"""Results as plain JSON values, or as a plain table."""

import math
from collections.abc import Iterable, Mapping
from html import escape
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


def fact_table(facts: Iterable[tuple[str, object]]) -> str:
    """Titled facts as an HTML table, for notebooks."""
    cells = '<tr><th style="text-align:left">{}</th><td style="text-align:left">{}</td></tr>'
    rows = "".join(cells.format(escape(title), escape(str(fact))) for title, fact in facts)
    return f"<table>{rows}</table>"
