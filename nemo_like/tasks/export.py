"""`task=export`: one of a run's checkpoints, as a Hugging Face model folder."""

import logging
from pathlib import Path

from nemo_like.config import Config
from nemo_like.runtime.run_state import read_state
from nemo_like.runtime.world import find_world
from nemo_like.tasks import TaskFolders
from nemo_like.training.export import choose_checkpoint, export, exported_step

logger = logging.getLogger(__name__)


def run(config: Config) -> TaskFolders | None:
    if (world := find_world()) and world.rank:
        return None
    checkpoint, run_dir = choose_checkpoint(config), Path(config.run_dir or ".").expanduser()
    step = read_state(checkpoint).step
    # After a fall-back from a damaged checkpoint, hf/ may be the only copy of later weights.
    newest = config.checkpoint.load is None and step >= (exported_step(run_dir / "hf") or 0)
    default = run_dir / ("hf" if newest else f"hf-step-{step:06}")
    folder = Path(config.export.dir or default).expanduser().absolute()
    export(checkpoint, folder, config, again=True)
    logger.info("Exported step %d to %s", step, folder)
    return TaskFolders(run_dir.absolute() if config.run_dir else None, folder)
