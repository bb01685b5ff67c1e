"""Requests that are not carried out."""

from typing import Any


class Refusal(Exception):
    """Becomes the JSON answer `{"error", "field", "row"}` with this status."""

    def __init__(
        self, status: int, message: str, field: str | None = None, row: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.field, self.row = status, field, row

    def to_dict(self) -> dict[str, Any]:
        return {"error": str(self), "field": self.field, "row": self.row}
