"""The audit of a log: statistical tests for the habits that make an estimate wrong."""

from backtrail.audit.auditing import audit
from backtrail.audit.finding import Finding

__all__ = ["Finding", "audit"]
