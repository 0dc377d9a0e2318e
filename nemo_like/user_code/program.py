"""Running another program, such as an inference server, so that it cannot outlive this rank.

It runs under the same keeper as a reward's worker does.
"""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nemo_like.lifeline import Lifeline

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1].split('\\n'); "
    "from nemo_like.user_code.keeper import keep_program; "
    "keep_program(int(sys.argv[2]), sys.argv[3:])"
)
_KILLING_S = 30


class KeptProgram:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        """What the program prints is added to `log`."""
        self.log = log
        self._lifeline = Lifeline()
        line = self._lifeline.child_end.fileno()
        with log.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, "\n".join(sys.path), str(line), *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[line],
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        return self._keeper.poll() is not None

    def kill(self) -> None:
        """Returns once the keeper has killed the program, and all that it started."""
        self._lifeline.cut()
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_KILLING_S)
