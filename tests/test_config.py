"""Bad config exits with status 2 and a cure, before any weights load."""

import pytest

from nemo_like import cli
from nemo_like.engine import model
from tests.harness import compose


def _forbid_loading():
    model.load_weights = None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "trainer.batchsize=4",
            "trainer.batchsize is not a setting. Did you mean trainer.batch_size",
        ),
        ("+optim.learning_rate=1", "optim.learning_rate is not a setting"),
        ("lr=1", "lr is not a setting. Did you mean optim.lr?"),
        ("algorithm.group_size=4", "Add algorithm=distill or algorithm=grpo"),
        ("partition=fancy", "round_robin"),
        ("trainer.batch_size=many", "trainer.batch_size: Value 'many'"),
        ("model.add_tokens=<|tool|>", "single item in brackets: 'model.add_tokens=[ITEM]'"),
        ("lora.rank=2 lora.targets=head", "lora.targets takes a list"),
        ("trainer.batch_size=0", "trainer.batch_size=0 is out of range. Use a value of at least 1"),
        ("optim.lr=nan", "optim.lr=nan is out of range"),
        ("optim.schedule=step", "Use one of: constant, linear, cosine"),
        ("optim.betas=[0.9]", "optim.betas=[0.9] needs two values"),
        ("packing.rows=2", "Add packing=padded"),
        ("parallel.tp=3", "parallel.tp=3 does not divide this model's 4 attention heads"),
        ("parallel.pp=6", "Use a value from 1 to 5"),
        ("packing.max_tokens=59", "Use packing.max_tokens=60 or more, or data.max_length=59"),
        ("packing.max_tokens=60 parallel.cp=4", "Use packing.max_tokens=64 or more"),
        ("packing=padded packing.rows=2", "Use packing.max_tokens=120 or more"),
        ("algorithm=grpo data.max_length=100", "algorithm.max_new_tokens=256"),
        ("data.train=nowhere.jsonl", "data.train"),
        ("model.name=./nowhere", "model.name=./nowhere: there is no"),
        ("run_dir=a b", "Error parsing override"),
    ],
)
def test_refusals(train, overrides, message):
    run = train(*overrides.split(), status=2, prepare=_forbid_loading)
    assert message in run.output
    assert "Traceback" not in run.output and not run.run_dir.exists()


def test_a_world_that_does_not_fit(train):
    world = {"RANK": "0", "WORLD_SIZE": "6"}
    assert "one of: 1, 2, 3, 6" in train("parallel.pp=4", env=world, status=2).output
    assert (
        "Use parallel.dp=3" in train("parallel.pp=2", "parallel.dp=2", env=world, status=2).output
    )


@pytest.mark.parametrize("path", sorted(cli.CONF.glob("*/*.yaml")), ids=lambda path: path.stem)
def test_every_preset_composes(path):
    needed = ["algorithm=grpo"] if path.parent.name == "rollout" else []
    assert compose(f"{path.parent.name}={path.stem}", *needed).algorithm.name


def test_later_overrides_beat_the_experiment():
    assert compose("experiment=demo").parallel.dp == 2
    config = compose("experiment=demo", "parallel=pp2", "model=tiny", "optim.lr=0.5")
    assert (config.parallel.dp, config.parallel.pp) == (None, 2)
    assert (config.model.name, config.optim.lr) == ("tiny", 0.5)
