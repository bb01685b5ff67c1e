"""The formats that backtrail itself writes, read as rows."""
