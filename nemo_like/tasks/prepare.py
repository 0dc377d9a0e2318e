"""`task=prepare`: download the model and tokenise the data, for a job that has no network."""

import logging

from nemo_like.config import Config
from nemo_like.training.inputs import (
    cache_folder,
    load_corpus,
    load_source,
    load_teacher,
    with_weights,
)

logger = logging.getLogger(__name__)


def run(config: Config) -> None:
    source = load_source(config.model, config.cache_dir, weights=False)
    teacher = load_teacher(config, source)  # Its tokens are checked before any weights are fetched.
    source = load_source(config.model, config.cache_dir, weights=True)
    if teacher is not None:
        teacher = with_weights(teacher, config.cache_dir)
    corpus = load_corpus(config, source, teacher)
    logger.info(
        "Prepared %s rows in %s, and the model in %s. The same overrides now run offline.",
        f"{len(corpus.train):,}",
        cache_folder(config.cache_dir),
        source.folder,
    )
