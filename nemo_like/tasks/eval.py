"""`task=eval`: validation alone, of any model or checkpoint."""

from functools import partial
from pathlib import Path

from nemo_like.config import Config
from nemo_like.tasks import TaskFolders
from nemo_like.training.evaluated_model import choose_model
from nemo_like.training.evaluation import check_reference, check_teacher, evaluate
from nemo_like.training.job import prepare_job
from nemo_like.training.ranks import on_all_ranks
from nemo_like.verify.startup import check_models


def run(config: Config) -> TaskFolders:
    requested, model = choose_model(config)
    job = prepare_job(requested)
    if model.reference is not None:
        check_reference(job, model.reference)
    if model.teacher_fingerprint is not None:
        check_teacher(job, model.teacher_fingerprint, is_named="algorithm.teacher" in config.given)
    check = partial(check_models, job)
    on_all_ranks(job, partial(evaluate, job, model, check))
    return TaskFolders(Path(str(requested.run_dir)).absolute())
