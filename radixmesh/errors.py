"""Errors that are shown to people as one line, with no traceback."""


class CommandError(Exception):
    """A command cannot go on. The message names the cause and, where it can, the cure."""


class StartupError(CommandError):
    """A service cannot start."""
