"""HTTP decisions, and their log."""

from backtrail.serving.server import create_app, serve

__all__ = ["create_app", "serve"]
