"""`task=train`: begin a run, resume it, or find that it is finished."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from nemo_like.config import Config
from nemo_like.runtime import train_log
from nemo_like.runtime.other_loggers import check_installed
from nemo_like.runtime.redaction import secrets_pattern
from nemo_like.runtime.run_dir import default_run_dir
from nemo_like.runtime.versions import describe_job
from nemo_like.runtime.world import is_first_rank
from nemo_like.tasks import TaskFolders
from nemo_like.training.config_file import config_text
from nemo_like.training.job import prepare_job
from nemo_like.training.ranks import on_all_ranks
from nemo_like.training.run import final_model_dir, train, with_saved_defaults
from nemo_like.verify.startup import check_models


def run(config: Config) -> TaskFolders:
    check_installed(config.logger)
    run_dir = Path(config.run_dir or default_run_dir()).expanduser().absolute()
    with train_log.recording(secrets_pattern(config)):
        if is_first_rank():
            train_log.note(describe_job())
            if (run_dir / train_log.LOG).exists():  # A resume that fails in set-up is logged too.
                train_log.write_to(run_dir)
        _train(config, run_dir)
    return TaskFolders(run_dir, final_model_dir(config.export, run_dir))


def _train(config: Config, run_dir: Path) -> None:
    requested = with_saved_defaults(replace(config, run_dir=str(run_dir)), run_dir)
    job = prepare_job(requested)
    if is_first_rank():
        # These are remembered. The first hashing is too slow for the watchdog.
        job.source.fingerprint()
        _ = job.source.untrained_digest
        if job.teacher is not None:
            job.teacher.fingerprint()
    check = partial(check_models, job)
    settings_text = config_text(requested, job.config, job.source, job.teacher)
    on_all_ranks(job, partial(train, job, settings_text, check))
