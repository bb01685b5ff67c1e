"""Self-contained HTML pages, from plain results."""

from backtrail.reports.pages import evaluation_page, logs_page, status_page

__all__ = ["evaluation_page", "logs_page", "status_page"]
