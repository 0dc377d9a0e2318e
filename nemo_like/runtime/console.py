"""Messages for the person watching: ours, without the libraries' noise."""

import logging
import os
import sys
import time
import warnings

from nemo_like.errors import RunError


class _Printer(logging.Handler):
    """Looks the stream up each time, because the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"Warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


def configure(speaks: bool = True) -> None:
    """Only one process of a run `speaks`, but any may warn."""
    libraries = "megatron|torch|transformers|huggingface_hub|wandb|pydantic|nemo_like"
    warnings.filterwarnings("ignore", module=rf"({libraries})\b")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logger = logging.getLogger("nemo_like")
    logger.handlers, logger.propagate = [_Printer()], False
    logger.setLevel(logging.INFO if speaks else logging.WARNING)


def show_failure(error: RunError) -> None:
    # Under torchrun or srun every rank finds the same mistake. A node's first rank reports it,
    # and the job ends before the others get to.
    if int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))) > 0:
        time.sleep(10)
    print(f"Error: {error}", file=sys.stderr, flush=True)
