"""One module per log format, each behind the interface in `base`."""
