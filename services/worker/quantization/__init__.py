"""Weights of few bits: reading checkpoints that have them, and making them from others."""
