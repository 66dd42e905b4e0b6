"""Incremental text and stop strings."""
