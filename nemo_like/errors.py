"""Failures that are shown as a message, without a traceback.

A traceback helps with a fault in the program, and only hides the cause of a fault in a job. Each
class carries the exit status by which a scheduler or a script tells the two kinds of failure apart.
"""


class RunError(Exception):
    """The run cannot go on."""

    exit_status = 1


class UserError(RunError):
    """Bad config or data. The message names the key, or the file and line, and the cure."""

    exit_status = 2


class Diverged(RunError):
    """The weights are no longer sound, so the failing run must not save them."""
