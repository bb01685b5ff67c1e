"""A policy for another runtime."""
