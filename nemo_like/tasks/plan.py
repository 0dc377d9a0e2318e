"""`task=plan`: what a run would do on any number of GPUs, from the data and config.json alone."""

from nemo_like.config import Config
from nemo_like.estimate.facts import DataFacts, Facts
from nemo_like.estimate.forecast import Forecast
from nemo_like.estimate.gpu import target_machine
from nemo_like.estimate.resolve import check_without_data, with_max_length
from nemo_like.estimate.steps import draw_steps, read_lengths
from nemo_like.runtime.run_dir import enter_run_dir
from nemo_like.runtime.world import is_first_rank
from nemo_like.tasks import TaskFolders
from nemo_like.training.inputs import load_corpus, load_source, load_teacher


def run(config: Config) -> TaskFolders | None:
    if not is_first_rank():
        return None
    machine = target_machine(config)
    source = load_source(config.model, config.cache_dir, weights=False)
    teacher = load_teacher(config, source)
    teacher_model = teacher.architecture if teacher else None
    check_without_data(config, machine, source.architecture, teacher_model)
    config = with_max_length(config, source.architecture)
    if config.plan.lengths is None:
        corpus = load_corpus(config, source, teacher)
        steps = draw_steps(config, corpus.train.lengths, corpus.train.target_counts, corpus.train)
        data = DataFacts.of_corpus(corpus, config.trainer.batch_size)
    else:
        lengths, target_counts = read_lengths(config)
        steps = draw_steps(config, lengths, target_counts)
        data = DataFacts.of_lengths(lengths, target_counts, config.trainer.batch_size)
    forecast = Forecast(config, Facts(machine, source.architecture, data, teacher_model), steps)
    run_dir = enter_run_dir(config.run_dir)
    forecast.report(run_dir)
    return TaskFolders(run_dir)
