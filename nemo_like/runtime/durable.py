"""Writing a run's files so that they appear whole or not at all.

`nemo_like.storage` does that for one process. This adds what a run needs: all ranks fill one folder
together, and a full disk gives a message and not a traceback.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from nemo_like import storage
from nemo_like.collectives import from_all_ranks, own_rank, wait_for_all
from nemo_like.errors import RunError

# torch.save and tokenizers have no error class for these.
_UNTYPED_WRITE_ERROR = re.compile(r"inline_container|iostream error|\(os error \d+\)")


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        is_io_error = isinstance(error, OSError | SafetensorError | CheckpointException)
        if not (is_io_error or _UNTYPED_WRITE_ERROR.search(str(error))):
            raise
        cause: object = error
        if isinstance(error, CheckpointException):
            cause = next(iter(error.failures.values()))[0]
        folder = next(path for path in target.absolute().parents if path.exists())
        raise RunError(
            f"Could not write {target} ({cause}). Its disk has "
            f"{shutil.disk_usage(folder).free / 1e9:.1f} GB free; if it is full or over quota, "
            "make room and run again. Earlier checkpoints are whole."
        ) from None


def replace_text(path: Path, text: str) -> None:
    with writing(path):
        storage.replace_text(path, text)


@contextmanager
def publishing(target: Path, staging: AbstractContextManager[Path]) -> Iterator[Path]:
    """All ranks fill the folder that `staging` gives to rank 0, which then publishes it."""
    with writing(target), ExitStack() as stack:
        staging_dir = None
        if own_rank() == 0:
            staging_dir = stack.enter_context(staging)
        staging_dir = from_all_ranks(staging_dir)[0]
        assert staging_dir is not None
        try:
            yield staging_dir
        except BaseException:
            # Rank 0 is about to be ended without a chance to free the room.
            shutil.rmtree(staging_dir, ignore_errors=True)
            raise
        wait_for_all()
    wait_for_all()
