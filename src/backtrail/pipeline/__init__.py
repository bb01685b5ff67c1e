"""Recurring runs, their state and promotion."""
