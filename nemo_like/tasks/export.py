"""`task=export`: one of a run's checkpoints, as a Hugging Face model folder."""

import logging
from pathlib import Path

from nemo_like.config import Config
from nemo_like.runtime.run_state import read_state
from nemo_like.runtime.world import is_first_rank
from nemo_like.tasks import TaskFolders
from nemo_like.training.export import choose_checkpoint, export, exported_step

logger = logging.getLogger(__name__)


def run(config: Config) -> TaskFolders | None:
    if not is_first_rank():
        return None
    checkpoint = choose_checkpoint(config)
    run_dir = Path(config.run_dir or ".").expanduser()
    step = read_state(checkpoint).step
    default = run_dir / "hf"
    # After a fall-back from a damaged checkpoint, hf/ may be the only copy of later weights.
    if config.checkpoint.load is not None or step < (exported_step(default) or 0):
        default = run_dir / f"hf-step-{step:06}"
    folder = Path(config.export.dir or default).expanduser().absolute()
    export(checkpoint, folder, config, again=True)
    logger.info("Exported step %d to %s", step, folder)
    return TaskFolders(run_dir.absolute() if config.run_dir else None, folder)
