"""Replacing the weights, and giving memory back. Both happen between two epochs."""
