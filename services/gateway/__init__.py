"""The public APIs, their limits, and the recovery of requests."""
