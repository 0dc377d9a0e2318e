"""Messages for the person who watches a run.

Every rank and every library would print its own. This lets one process speak, quiets the libraries,
and keeps text from users' files from commanding the terminal.
"""

import logging
import os
import re
import sys
import threading
import time
import traceback
import warnings

from tqdm import tqdm

from nemo_like.errors import RunError

# Control characters but tab and new line, the marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Messages quote users' files, which must not be able to command the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _Printer(logging.Handler):
    """Looks the stream up each time, because the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        if record.levelno >= logging.WARNING:
            print(f"Warning: {message}", file=sys.stderr, flush=True)
        else:
            print(message, flush=True)


def _format_warning(message: object, *_: object, **__: object) -> str:
    return f"Warning: {printable(str(message))}\n"


def _print_traceback(_: object, error: BaseException, __: object) -> None:
    sys.stderr.write(printable("".join(traceback.format_exception(error))))


def configure(speaks: bool = True) -> None:
    """Only one process of a run `speaks`, but any may warn."""
    libraries = "megatron|torch|transformers|huggingface_hub|wandb|pydantic|nemo_like"
    warnings.filterwarnings("ignore", module=rf"({libraries})\b")
    warnings.formatwarning = _format_warning
    sys.excepthook = _print_traceback
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # torch's compiler makes a hidden progress bar. In a spawned rank its default lock would be a
    # named semaphore, which Python reports as leaked when the run ends.
    tqdm.set_lock(threading.RLock())
    # On a host without a GPU, the second would say that "No CUDA runtime is found".
    for name in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Hydra's plugins report what they have submitted, and the best trial of a search.
    for name in ("nemo_like", "hydra_plugins"):
        logger = logging.getLogger(name)
        logger.handlers = [_Printer()]
        logger.propagate = False
        logger.setLevel(logging.INFO if speaks else logging.WARNING)


def show_failure(error: RunError) -> None:
    # Under torchrun or srun every rank finds the same mistake. A node's first rank reports it,
    # and the job ends before the others get to.
    if int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0))) > 0:
        time.sleep(10)
    print_error(error)


def print_error(error: RunError) -> None:
    print(f"Error: {printable(str(error))}", file=sys.stderr, flush=True)
