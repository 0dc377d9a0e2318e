"""Describing what users' code has raised, in plain values that can travel to the rank."""

import os
import traceback

from nemo_like.user_code.messages import Failure


def as_failure(error: BaseException, serving_pid: int) -> Failure:
    if os.getpid() != serving_pid:  # A fork of the user's is on its way out.
        raise error
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, SystemExit):
        # Name the line that began it, and not one inside argparse.
        frames[:] = [frame for frame in frames if not frame.filename.endswith("/argparse.py")]
        what = message = f"it called sys.exit({error.code!r})"
    else:
        what = repr(error)
        message = str(error) or what
    where = f"{frames[-1].filename}:{frames[-1].lineno}"
    return Failure(f"{what:.1000} at {where}", message=f"{message:.10000}")
