"""The messages that the store holds."""
