"""`task=eval`: validation alone, of any model or checkpoint."""

import copy
import logging
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from nemo_like.collectives import own_rank
from nemo_like.config import Config, LoraConfig
from nemo_like.errors import RunError
from nemo_like.runtime.checkpoints import Checkpoints
from nemo_like.runtime.report import write_records
from nemo_like.runtime.run_dir import default_run_dir, enter_run_dir
from nemo_like.runtime.run_state import read_state
from nemo_like.tasks.export import check_replaceable, choose_checkpoint, export, is_export_of
from nemo_like.tasks.job import Job, prepare_job
from nemo_like.tasks.ranks import make_algorithm, make_policy, on_all_ranks

logger = logging.getLogger(__name__)


def run(config: Config) -> None:
    config, step = copy.deepcopy(config), 0
    run_dir = Path(config.run_dir).expanduser() if config.run_dir else None
    if config.checkpoint.load or (run_dir and Checkpoints(run_dir).steps()):
        checkpoint = choose_checkpoint(config)
        step, run_dir = read_state(checkpoint).step, run_dir or checkpoint.parent.parent
        config.model.name = str(_exported(checkpoint, step, run_dir, config).absolute())
        config.run_dir = str(run_dir / f"eval-step-{step:06}")
    elif ((run_dir := run_dir or default_run_dir()) / ".wandb_id").exists():
        config.run_dir = str(run_dir / "eval-step-000000")  # Clear of a training run's metrics.
    config.lora = LoraConfig()  # An export has its adapters merged in.
    job = prepare_job(config)
    on_all_ranks(job, partial(_evaluate, job, step))


def _exported(checkpoint: Path, step: int, run_dir: Path, config: Config) -> Path:
    if is_export_of(checkpoint, run_dir / "hf"):
        return run_dir / "hf"
    folder = run_dir / f"hf-step-{step:06}"
    run_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(run_dir / ".export.lock"):  # Under torchrun or srun every rank comes here.
        if not is_export_of(checkpoint, folder):
            check_replaceable(folder)
            export(checkpoint, folder, config)
    return folder


def _evaluate(job: Job, step: int, device: torch.device) -> None:
    algorithm, run_dir = make_algorithm(job, step), enter_run_dir(job.config.run_dir)
    dataset = job.corpus.validation
    assert dataset is not None
    metrics = algorithm.validate(make_policy(job, device), dataset, step)
    if own_rank() == 0:
        write_records(run_dir / "metrics.jsonl", [{"step": step, **metrics}])
        if algorithm.records:
            write_records(run_dir / "completions.jsonl", algorithm.records)
        if metrics.get("val/unscored") == 1:
            raise RunError(
                f"No completion got a reward; they are in {run_dir}. Check algorithm.rewards, "
                "and that the rows have the columns that it reads."
            )
    figures = "".join(f"\n  {name}  {value:.4f}" for name, value in metrics.items())
    logger.info("Evaluated %d rows; the results are in %s%s", len(dataset), run_dir, figures)
