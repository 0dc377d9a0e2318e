"""Running the real command line, and functions on real ranks, without paying for imports each time.

Each launch is a fresh process forked from a server that has only imported the libraries.
"""

import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

ROOT = Path(__file__).parent.parent
TIMEOUT_S = 300

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.preload"])


def _enter(log, cwd, env, target):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's & has it ignored.
    os.chdir(cwd)
    for name, value in env.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    target()


def _command_line(overrides, prepare):
    from nemo_like.cli import main

    if prepare:
        prepare()
    sys.argv = ["train.py", *overrides]
    main()


def world_size(overrides):
    sizes = dict(item.split("=", 1) for item in overrides if item.startswith("parallel."))
    size = 1
    for name in ("tp", "pp", "cp", "dp"):
        size *= int(sizes.get(f"parallel.{name}", 1))
    return size


class Launch:
    most_gpu_ranks = None  # By default, one for each GPU.

    def __init__(self, target, overrides, cwd, env=None):
        env = dict(env or {})
        if "device=cuda" not in overrides:
            env.setdefault("CUDA_VISIBLE_DEVICES", "")
        elif world_size(overrides) > (self.most_gpu_ranks or torch.cuda.device_count()):
            pytest.skip(f"needs {world_size(overrides)} GPU(s)")
        named = [item[8:] for item in overrides if item.startswith("run_dir=")]
        self.run_dir = Path(cwd, named[-1]) if named else None
        file, self._log = tempfile.mkstemp(suffix=".log")
        os.close(file)
        self.process = context.Process(target=_enter, args=(self._log, cwd, env, target))
        self.process.start()

    @property
    def output(self):
        return Path(self._log).read_text()

    @property
    def metrics(self):
        return read_jsonl(self.run_dir / "metrics.jsonl")

    @property
    def steps(self):
        return [row for row in self.metrics if row["step"]]

    def family(self):
        """The ranks, in order, and whatever they started."""
        launcher = psutil.Process(self.process.pid)
        ranks = sorted(launcher.children(), key=lambda child: (child.create_time(), child.pid))
        return ranks + [child for child in launcher.children(recursive=True) if child not in ranks]

    def wait_for(self, text):
        wait_until(lambda: text in self.output or not self.process.is_alive())
        assert text in self.output, self.output
        return self

    def finish(self, status=0):
        self.process.join(TIMEOUT_S)
        self.process.kill()
        assert self.process.exitcode == status, self.output
        return self


def start(cwd, *overrides, prepare=None, env=None):
    """`prepare` runs in the launcher first, and CPU ranks inherit what it changes."""
    return Launch(partial(_command_line, overrides, prepare), overrides, cwd, env)


def compose(*overrides):
    import hydra

    from nemo_like import cli

    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        return cli.jobs.to_config(hydra.compose("config", list(overrides)))


def cut_finely():
    """Give the test models several buckets and optimizer segments, as real ones have."""
    from nemo_like.engine.layers.transformers_stage import stage
    from nemo_like.engine.state import data_parallel, optimizer

    data_parallel.BUCKET_ELEMENTS, optimizer.SEGMENT_ELEMENTS = 5000, 2000
    stage.SMALL_GRADIENT = 100


class RankEngine:
    """A job's model, trainer and sampler on one rank, with the calls that tests often make."""

    def __init__(self, job, device):
        from nemo_like.training.ranks import load_policy, make_models, make_trainer

        self.job, self.config = job, job.config
        self.model = load_policy(job, device)
        self.trainer = make_trainer(job, self.model)
        self.models = make_models(job, self.model)
        self.stages, self.topology = self.model.stages, self.model.topology
        self.optimizer = self.trainer.optimizer

    def sampler(self, kv_cache_bytes):
        """A job that does not sample gives its own sampler no room for a cache."""
        from nemo_like.engine.decoding.sampler import NativeSampler

        return NativeSampler(self.model, kv_cache_bytes)

    def sft_step(self, samples, lr):
        from nemo_like.algorithms.sft import cross_entropy

        self.trainer.begin_step(lr)
        batch = self.trainer.place(samples)
        return self.trainer.update(batch, cross_entropy(batch))

    def logprobs(self, samples, reference=False, temperature=1.0):
        """Of all targets, in order."""
        from nemo_like.collectives import from_all_ranks

        model = self.model.starting_model() if reference else self.model
        by_sample = {}
        for held in from_all_ranks(model.logprobs(samples, temperature).held):
            by_sample |= held
        return torch.cat([torch.empty(0), *(torch.tensor(by_sample[n]) for n in sorted(by_sample))])


def _each_job_on_rank(function, jobs, folder, device):
    cut_finely()
    results = {}
    for name, job in jobs.items():
        print(f"Running {name}.", flush=True)  # So that a failure's output says whose it is.
        results[name] = function(RankEngine(job, device))
    (folder / f"{torch.distributed.get_rank():03}").write_bytes(pickle.dumps(results))


def _launch_jobs(function, overrides_by_name, folder):
    from nemo_like.training.job import prepare_job
    from nemo_like.training.ranks import on_all_ranks

    jobs = {name: prepare_job(compose(*overrides)) for name, overrides in overrides_by_name.items()}
    on_all_ranks(next(iter(jobs.values())), partial(_each_job_on_rank, function, jobs, folder))


def each_on_ranks(function, overrides_by_name):
    """`on_ranks` for several jobs, by name. They must have one layout, and share one launch."""
    first_overrides = next(iter(overrides_by_name.values()))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        Launch(
            partial(_launch_jobs, function, overrides_by_name, folder), first_overrides, folder
        ).finish()
        by_rank = [pickle.loads(path.read_bytes()) for path in sorted(folder.iterdir())]
    return {name: [results[name] for results in by_rank] for name in overrides_by_name}


def on_ranks(function, *overrides):
    """What `function(engine)` returns on each rank."""
    return each_on_ranks(function, {"the job": overrides})["the job"]


def trajectory(prompt_ids, tokens, logprobs=None, truncated=False):
    """As a sampler on rank 0 would have made it."""
    from nemo_like.sample import IGNORE, Sample, Trajectory

    sample = Sample(
        input_ids=np.int32([*prompt_ids, *tokens]),
        labels=np.int32([IGNORE] * len(prompt_ids) + tokens),
        sampler_logprobs=np.float32(logprobs or [0] * len(tokens)),
    )
    return Trajectory(
        prompt_length=len(prompt_ids),
        completion_length=len(tokens),
        target_count=len(tokens),
        truncated=truncated,
        entropy=0.0,
        weights_version=0,
        owner=0,
        sample=sample,
    )


def own_pieces(engine, kind):
    return [
        (piece.name, piece.shape, piece.region, piece.data.cpu().clone().numpy())
        for piece, _ in engine.optimizer.pieces(kind)
    ]


def assemble(pieces_by_rank):
    """Whole tensors from every rank's `own_pieces`. Copies must agree, and none may have a gap."""
    tensors = {}
    for name, shape, region, data in (piece for rank in pieces_by_rank for piece in rank):
        part = tensors.setdefault(name, torch.full(shape, torch.nan))[region]
        data = torch.from_numpy(data)
        torch.testing.assert_close(torch.where(part.isnan(), data, part), data, rtol=0, atol=0)
        part.copy_(data)
    assert not any(tensor.isnan().any() for tensor in tensors.values())
    return tensors


def layout(text):
    """'tp=2 pp=2 packing=padded' as overrides."""
    short = ("tp", "pp", "cp", "dp", "sp", "ep", "vpp")
    items = [f"parallel.{x}" if x.split("=")[0] in short else x for x in text.split()]
    return items if "parallel.dp=" in " ".join(items) else ["parallel.dp=1", *items]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
