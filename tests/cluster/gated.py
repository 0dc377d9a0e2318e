"""A short GRPO run that gate.py holds, with overrides that a careless shell would mangle."""

import json
import shutil
from pathlib import Path

from tests.harness import read_jsonl, write_jsonl

STEPS = 4
DATA = "my data/a=1, b.jsonl"
OVERRIDES = [
    "model=tiny",
    "algorithm=grpo",
    "algorithm.rewards=[gate.py:score, exact_match]",
    "algorithm.group_size=2",
    "algorithm.max_new_tokens=4",
    f"data.train='{DATA}'",
    "optim.betas=[0.8, 0.9]",
    r'''logger.name="it's \"lr=1,2\"  $HOME `id` * ; x"''',
    "trainer.batch_size=4",
    f"trainer.max_steps={STEPS}",
]


def set_up(folder):
    shutil.copy(Path(__file__).with_name("gate.py"), folder)
    (folder / DATA).parent.mkdir()
    write_jsonl(folder / DATA, [{"question": f"{n}+1?", "answer": f"{n + 1}"} for n in range(16)])


def all_ranks_are(event, folder, ranks):
    return all((folder / f"{event}-{rank}").exists() for rank in range(ranks))


def release(folder):
    (folder / "gate-used").touch()


def arguments(folder, rank):
    return json.loads((folder / f"argv-{rank}.json").read_text())


def steps(run_dir):
    return [row["step"] for row in read_jsonl(run_dir / "metrics.jsonl")]
