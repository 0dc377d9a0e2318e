"""The step times that task=plan estimates, beside those that jobs take on this CPU.

It measures the rates of a rank (cpu_rates.py), and gives them to task=plan as those of any device.
Measurements are kept in `--saved`, so that a changed estimate needs no new runs.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

from cpu_rates import measure_rates
from gpu_workloads import GrpoWorkload, SftWorkload, Workload
from harness import HAS_BF16, our_command, run_ours
from random_models import SMOLLM2_135M, write_model

STEPS = {"warmup_steps": 1, "timed_steps": 2}
WORKLOADS: dict[str, Workload] = {
    "sft": SftWorkload(
        SMOLLM2_135M, batch_size=12, median_length=192, max_length=1024, length_sigma=0.6, **STEPS
    ),
    "grpo": GrpoWorkload(
        SMOLLM2_135M, prompts=4, group_size=8, question_length=80, new_tokens=48, **STEPS
    ),
}
RANKS = {"parallel.dp=1": 1, "parallel.dp=2": 2, "parallel.pp=2": 2}


def measure(workload: Workload, model: Path, overrides: list[str]) -> dict[str, float]:
    steps = run_ours(workload.rows(), overrides, model)[workload.warmup_steps :]
    names = "step_s", "generate_s"
    return {name: fmean(row.get(f"time/{name}", 0) for row in steps) for name in names}


def plan(workload: Workload, model: Path, overrides: list[str]) -> dict[str, float]:
    """Of the steps that are timed."""
    rows = workload.rows()
    first = len(rows) * workload.warmup_steps // (workload.warmup_steps + workload.timed_steps)
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "rows.jsonl"), Path(folder, "plan")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows[first:]))
        command = our_command(model, data, out, ["task=plan", *overrides])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads((out / "estimates.json").read_text())["time"]


def compare(args: argparse.Namespace, model: Path, name: str, layout: str, saved: dict) -> None:
    workload, ranks = WORKLOADS[name], RANKS[layout]
    overrides = [*workload.overrides(), layout, f"precision={args.precision}"]
    overrides += ["device=cpu", "data.shuffle=false"]
    device, job = f"{args.precision}, {ranks} rank(s)", f"{args.precision}, {name}, {layout}"
    if device not in saved:
        saved[device] = measure_rates(workload.shape, args.precision, ranks)
    if job not in saved:
        saved[job] = measure(workload, model, overrides)
    args.saved.write_text(json.dumps(saved, indent=2))
    if args.measure_only:
        return
    rates = [f"plan.{key}={value}" for key, value in saved[device].items()]
    planned, measured = plan(workload, model, overrides + rates), saved[job]
    print(
        f"| {name} | {layout} | {planned['step_s']:.2f} | {measured['step_s']:.2f} | "
        f"{planned['step_s'] / measured['step_s'] - 1:+.0%} | "
        f"{planned['generation_s']:.2f} | {measured['generate_s']:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saved", type=Path, default=Path("outputs/measured_times.json"))
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precision", choices=["bf16", "fp32"])
    parser.add_argument("--measure-only", action="store_true")
    parser.set_defaults(precision="bf16" if HAS_BF16 else "fp32")
    args = parser.parse_args()
    args.saved.parent.mkdir(parents=True, exist_ok=True)
    saved = json.loads(args.saved.read_text()) if args.saved.exists() else {}
    print("| Job | Layout | Planned s | Measured s | Error | Generation: planned | Measured |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(SMOLLM2_135M, Path(folder))
        for name in args.only:
            for layout in RANKS:
                compare(args, model, name, layout, saved)
    print(f"{args.saved} has the rates and the measured times. Delete it to measure again.")


if __name__ == "__main__":
    main()
