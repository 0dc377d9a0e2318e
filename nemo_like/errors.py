"""Failures that are shown as a message, without a traceback."""


class RunError(Exception):
    """The run cannot go on."""

    exit_status = 1


class UserError(RunError):
    """Bad config or data. The message names the key, or the file and line, and the cure."""

    exit_status = 2


class Diverged(RunError):
    """The weights are no longer sound, so the failing run must not save them."""
