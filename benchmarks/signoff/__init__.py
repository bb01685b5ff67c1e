"""Limits, segments and rules: what a policy must get right to be signed off."""
