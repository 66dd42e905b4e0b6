"""Errors that are shown to people as one line, with no traceback."""


class StartupError(Exception):
    """A service cannot start. The message names the cause and, where it can, the cure."""
