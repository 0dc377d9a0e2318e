"""`task=preview`: check every row, and show what would be trained, without loading weights."""

from pathlib import Path

from nemo_like.config import Config
from nemo_like.runtime.run_dir import default_run_dir
from nemo_like.runtime.world import is_first_rank
from nemo_like.tasks import TaskFolders
from nemo_like.training.inputs import load_corpus, load_source
from nemo_like.training.preview import preview


def run(config: Config) -> TaskFolders | None:
    if not is_first_rank():
        return None
    source = load_source(config.model, config.cache_dir, weights=False)
    corpus = load_corpus(config, source)
    folder = Path(config.run_dir or default_run_dir()).expanduser()
    preview(corpus, source.tokenizer(), folder)
    return TaskFolders(folder.absolute())
