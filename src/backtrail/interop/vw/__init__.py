"""Vowpal Wabbit's contextual bandit logs: `--cb` text, `--cb_adf` text and DSJSON."""
