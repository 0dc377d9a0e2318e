"""The tool of tool_waits.py. It sleeps as a plain function does, without giving way to others."""

import os
import time


def wait() -> str:
    """Wait a while."""
    time.sleep(float(os.environ["TOOL_WAIT_S"]))
    return "done"
