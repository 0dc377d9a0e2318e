"""Measures the figures of docs/planning.md, which hold the planner's estimates against real runs.

python benchmarks/partitions.py search   how long a plan takes
python benchmarks/partitions.py steps    real DP=2 and PP=2 runs of each partition
python benchmarks/partitions.py memory   the memory estimate beside a measured peak

Further arguments are overrides for the runs, such as device=cuda.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

import hydra
import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from nemo_like import cli
from nemo_like.estimate.facts import DataFacts, Facts, Machine
from nemo_like.estimate.memory import GB, PlannedUpdate, estimate_memory
from nemo_like.estimate.planner_setup import make_planner
from nemo_like.estimate.resolve import resolve
from nemo_like.estimate.steps import draw_steps
from nemo_like.models.families import read_architecture
from nemo_like.runtime import console
from nemo_like.tasks import train
from nemo_like.training.job import prepare_job
from nemo_like.training.ranks import (
    load_policy,
    make_algorithm,
    make_models,
    make_trainer,
    on_all_ranks,
)

SEEDS = 3
STEPS = 36
WARMUP = 4  # The first steps of a run are left out of its means.
BATCH = 16
VOCAB = 256
LONG_ROW = 300  # Rows with more tokens than this come from a second Markov chain.
VARIANTS = ["round_robin", "longest_first", "balanced", "balanced partition.lookahead=4"]


def compose(overrides):
    with hydra.initialize_config_dir(str(cli.CONF), version_base="1.3"):
        return cli.jobs.to_config(hydra.compose("config", overrides.split()))


def long_tailed(rng, count, median, cap):
    return np.clip(rng.lognormal(np.log(median), 1, count).astype(int), 8, cap).tolist()


def llama(hidden, layers, vocab, head_dim=64):
    return LlamaConfig(
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=hidden // head_dim,
        num_key_value_heads=max(2, hidden // head_dim // 4),
        vocab_size=vocab,
    )


def markov_row(rng, successors, length):
    """Token ids, each chosen at random from the four that may follow the one before it."""
    ids = [int(rng.integers(VOCAB))]
    for choice in rng.integers(0, 4, length - 1):
        ids.append(int(successors[ids[-1], choice]))
    return ids


def make_inputs(folder, model):
    """Writes a model and its data, and returns the overrides that train on them.

    Long rows have a distribution of their own. Otherwise lookahead could not harm the loss, and
    finding that it does not would mean nothing.
    """
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(model).save_pretrained(folder / "model")
    rng = np.random.default_rng(0)
    short_chain, long_chain = rng.integers(0, VOCAB, (2, VOCAB, 4))
    for name, count in {"train": STEPS * BATCH, "validation": 64}.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            for length in long_tailed(rng, count, median=96, cap=1024):
                chain = long_chain if length > LONG_ROW else short_chain
                ids = markov_row(rng, chain, length)
                print(json.dumps({"input_ids": ids, "labels": ids}), file=file)
    return (
        f"model.name={folder}/model data.train={folder}/train.jsonl cache_dir={folder}/cache "
        f"trainer.batch_size={BATCH} packing.max_tokens=1024 device=cpu precision=fp32 logger=none"
    )


def run_in_child(function, *arguments):
    """Each run needs a fresh process. Forking saves it the imports, and its stdout is dropped."""

    def quietly():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit("A run failed.")


def search(folder, overrides):
    model = read_architecture(llama(hidden=4096, layers=32, vocab=128256, head_dim=128))
    print("| Samples | DP | PP | Algorithm | Slowest of 3 plans, s |")
    data = DataFacts(longest_rows=(16384,), mean_length=1500, mean_targets=1500)
    cases = [(128, 8, 1), (256, 4, 4), (512, 4, 8), (8192, 128, 4)]
    for algorithm in ("sft", "grpo"):
        for count, dp, pp in cases:
            text = f"algorithm={algorithm} parallel.dp={dp} parallel.pp={pp} {overrides}"
            requested = compose(text)
            machine = Machine(requested.device, dp * pp, has_bf16=True, memory_gb=None)
            planner = make_planner(resolve(requested, Facts(machine, model, data)), model)
            seconds = []
            for seed in range(3):
                lengths = long_tailed(np.random.default_rng(seed), count, median=1500, cap=16384)
                started = time.perf_counter()
                planner.plan(lengths, lengths)
                seconds.append(time.perf_counter() - started)
            print(f"| {count} | {dp} | {pp} | {algorithm} | {max(seconds):.3f} |", flush=True)


def first_steps(job):
    data = job.corpus.train
    return draw_steps(job.config, data.lengths, data.target_counts).first_steps


def measure_run(overrides):
    """Trains once, and returns each metric's mean with the simulated time of the same steps."""
    config = compose(overrides)
    job = prepare_job(config)
    planned = first_steps(job)[WARMUP:]
    run_in_child(train.run, config)
    lines = Path(config.run_dir, "metrics.jsonl").read_text().splitlines()
    rows = [row for row in map(json.loads, lines) if row["step"] > WARMUP]
    result = {}
    for name in rows[0]:
        result[name] = fmean(row[name] for row in rows)
    result["val/loss"] = rows[-1]["val/loss"]
    result["predicted"] = 0.0
    for step in planned:
        result["predicted"] += job.planner.workload(*step).step_time(job.planner.plan(*step))
    for name in ("max_seq_in_batch", "compute_s"):
        result[f"{name}/gap"] = fmean(gap_between_ranks(row, name, job.planner.dp) for row in rows)
    return result


def gap_between_ranks(row, name, dp):
    values = [row[f"{name}/dp_rank_{rank}"] for rank in range(dp)]
    return max(values) - min(values)


def print_results(results, baselines):
    """Both arguments have one result for each seed. The baselines are round_robin's."""
    for name in results[0]:
        if name.startswith(("max_seq", "compute_s", "time/")):
            print(f"  {name}: {fmean(result[name] for result in results):.4f}")
    for name in ("time/step_s", "predicted"):
        ratios = []
        for result, baseline in zip(results, baselines, strict=True):
            ratios.append(result[name] / baseline[name])
        print(f"  {name} over round_robin: {fmean(ratios):.3f}, {np.round(ratios, 3)}")
    losses = " ".join(f"{result['val/loss']:.3f}" for result in results)
    print(f"  val/loss: {losses}", flush=True)


def steps(folder, overrides):
    base = make_inputs(folder, llama(hidden=128, layers=4, vocab=VOCAB))
    base += f" data.validation={folder}/validation.jsonl optim.lr=1e-2 optim.schedule=linear"
    for dp, pp in [(2, 1), (1, 2)]:
        runs = defaultdict(list)
        # The variants take turns, so that a slow spell of the machine hits all alike.
        for seed in range(SEEDS):
            for number, variant in enumerate(VARIANTS):
                text = f"{base} parallel.dp={dp} parallel.pp={pp} partition={variant} seed={seed}"
                run_dir = folder / f"run-{dp}-{seed}-{number}"
                runs[variant].append(measure_run(f"{text} run_dir={run_dir} {overrides}"))
        for variant, results in runs.items():
            print(f"DP={dp} PP={pp} {variant}")
            print_results(results, runs["round_robin"])


def measure_rank(job, folder, device):
    def private():  # Ranks keep the memory that they free, so this is also the peak so far.
        usage = psutil.Process().memory_info()
        return usage.rss - usage.shared

    before = private()
    steps = job.config.trainer.max_steps
    algorithm = make_algorithm(job, steps)
    policy = load_policy(job, device)
    trainer = make_trainer(job, policy)
    models = make_models(job, policy)
    for step in range(steps):
        experience = algorithm.collect(job.order.batch(step * BATCH).tolist(), step + 1, models)
        trainer.begin_step(lr=1e-4)
        algorithm.update(experience.data, models, trainer)
        trainer.end_step()
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else private() - before
    stage = policy.topology.pp.rank()
    (folder / f"peak-{stage}-{torch.distributed.get_rank()}").write_text(str(peak / GB))


def memory(folder, overrides):
    base = make_inputs(folder, llama(hidden=512, layers=8, vocab=8192))
    base += " trainer.max_steps=2 parallel.dp=1"
    print("| Run | Stage | Estimate, GB | Measured, GB |")
    for layout in ["", "trainer.recompute=true", "parallel.dp=2", "parallel.tp=2", "parallel.pp=2"]:
        job = prepare_job(compose(f"{base} {layout} {overrides}"))
        planned = first_steps(job)
        updates = [PlannedUpdate(step, job.planner.plan(*step), step.lengths) for step in planned]
        stages = estimate_memory(job.config, job.source.architecture, job.planner, updates)
        peaks = Path(tempfile.mkdtemp(dir=folder))
        run_in_child(on_all_ranks, job, partial(measure_rank, job, peaks))
        for number, stage in enumerate(stages):
            peak = max(float(path.read_text()) for path in peaks.glob(f"peak-{number}-*"))
            estimate = stage.total - stage.process
            print(f"| {layout} | {number} | {estimate:.2f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    benchmarks = {"search": search, "steps": steps, "memory": memory}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    os.environ.update(OMP_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")  # For the forks.
    torch.set_num_threads(1)
    console.configure()
    with tempfile.TemporaryDirectory() as name:
        benchmarks[sys.argv[1]](Path(name), " ".join(sys.argv[2:]))
