"""One part of the benchmarks for one GPU, with random weights and rows, so without a network.

It writes summary.md, figures.json and each run's log and metrics into --out. Exit status 1 means
that a figure could not be measured; a missed target is only reported. docs/gpu-host.md gives the
method.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import decoding
import gpu_results as results
import gpu_workloads as workloads
from gpu_results import Measurement
from gpu_runs import Bench
from random_models import write_model
from trl_candidates import grpo_candidates, sft_candidates

LORA_RANK = 16


def verify(bench: Bench, args: argparse.Namespace) -> bool:
    problem = bench.run_ours(["task=verify", *args.set])
    write_summary(bench, [problem or "", last_lines_of_our_log(bench)])
    return problem is None


def against_trl(bench: Bench, args: argparse.Namespace) -> bool:
    is_sft = isinstance(bench.workload, workloads.SftWorkload)
    make_candidates = sft_candidates if is_sft else grpo_candidates
    candidates = make_candidates(bench.workload, bench.workload.rows())
    ours, theirs = bench.measure_ours(args.set), []
    write_figures(bench, ours, theirs, {})
    for number, candidate in enumerate(candidates, start=1):
        if args.trl is not None and number not in args.trl:
            continue
        measurement = bench.measure_trl(number, candidate)
        theirs.append(results.with_share_of_peak(measurement, ours) if is_sft else measurement)
        # After every run, so that a benchmark that is killed still leaves what it had.
        judge = results.sft_verdicts if is_sft else results.grpo_verdicts
        write_figures(bench, ours, theirs, judge(ours, theirs))
    return not ours.problem and results.fastest(theirs) is not None


def lora(bench: Bench, args: argparse.Namespace) -> bool:
    ours = bench.measure_ours([f"lora.rank={LORA_RANK}", *args.set])
    write_figures(bench, ours, [], results.lora_verdicts(ours))
    return not ours.problem


def decode(bench: Bench, args: argparse.Namespace) -> bool:
    rows = bench.scratch / "rows.jsonl"
    problem = bench.run_ours(
        ["task=eval", decoding.ALGORITHM, f"data.validation={rows}", *args.set]
    )
    if problem:
        write_summary(bench, [problem, last_lines_of_our_log(bench)])
        return False
    lines = (bench.out / "nemo-like.log").read_text().splitlines()
    table = [line for line in lines if line.startswith("|")]
    (bench.out / "summary.md").write_text("\n".join([describe_model(bench) + ".", "", *table, ""]))
    return True


def profile(bench: Bench, args: argparse.Namespace) -> bool:
    step = bench.workload.warmup_steps + 1
    options = [f"trainer.profile_step={step}", f"trainer.stop_after={step}", *args.set]
    if problem := bench.run_ours(options):
        write_summary(bench, [problem, last_lines_of_our_log(bench)])
        return False
    shutil.copytree(bench.run_dir / "profile", bench.out, dirs_exist_ok=True)
    (operators,) = (bench.run_dir / "profile").glob("*.txt")
    write_summary(bench, [f"The operators of step {step}:", f"```\n{operators.read_text()}```"])
    return True


PARTS: dict[str, tuple[Callable[[Bench, argparse.Namespace], bool], workloads.Workload]] = {
    "verify-sft": (verify, workloads.VERIFY_SFT),
    "verify-grpo": (verify, workloads.VERIFY_GRPO),
    "sft": (against_trl, workloads.SFT),
    "lora": (lora, workloads.LORA),
    "grpo": (against_trl, workloads.GRPO),
    "decode": (decode, workloads.DECODE),
    "profile": (profile, workloads.SFT),
}


def write_figures(
    bench: Bench, ours: Measurement, theirs: list[Measurement], verdicts: dict[str, str]
) -> None:
    if bench.rehearsal:
        verdicts = dict.fromkeys(verdicts, "not judged in a rehearsal")
    figures = {"nemo_like": asdict(ours), "trl": list(map(asdict, theirs)), "targets": verdicts}
    (bench.out / "figures.json").write_text(json.dumps(figures, indent=2))
    paragraphs = [results.table([ours, *theirs])]
    if theirs:
        paragraphs.append(results.comparison(ours, theirs))
    if verdicts:
        rows = [f"| {target} | {verdict} |" for target, verdict in verdicts.items()]
        paragraphs.append("\n".join(["| Target on an H100 | Verdict |", "|---|---|", *rows]))
    if ours.problem:
        paragraphs.append(last_lines_of_our_log(bench))
    write_summary(bench, paragraphs)


def last_lines_of_our_log(bench: Bench) -> str:
    log = bench.out / "nemo-like.log"
    if not log.exists():
        return ""
    _command, *lines = log.read_text(errors="replace").splitlines()
    return "\n".join(["```", *lines[-20:], "```"])


def describe_model(bench: Bench) -> str:
    shape = bench.workload.shape
    return (
        f"A random {shape['model_type']} with {shape['num_hidden_layers']} layers of width "
        f"{shape['hidden_size']:,}"
    )


def write_summary(bench: Bench, paragraphs: list[str]) -> None:
    job = f"{describe_model(bench)}; {bench.workload}."
    if bench.rehearsal:
        job += " **A rehearsal on the CPU, without Liger or FlexAttention: no measurement.**"
    (bench.out / "summary.md").write_text("\n\n".join(filter(None, [job, *paragraphs])) + "\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=3600, help="for all runs together")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the CPU")
    parser.add_argument("--trl", type=int, nargs="+", help="only these runs of TRL, by number")
    parser.add_argument("--set", nargs="+", default=[], help="overrides for nemo-like")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    deadline = time.monotonic() + args.seconds
    run_part, workload = PARTS[args.part]
    # TRL refuses to start if one process sees several GPUs.
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if args.rehearse else first_gpu
    if args.rehearse:
        workload = workload.tiny()
    out = args.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(workload.shape, Path(scratch, "model"))
        succeeded = run_part(
            Bench(workload, model, out, Path(scratch), deadline, args.rehearse), args
        )
    print((out / "summary.md").read_text())
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
