"""Runs of nemo-like and TRL that share a time limit, keep their logs, and may fail."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu_results import Measurement, from_steps
from gpu_workloads import Row, Workload
from harness import our_command, trl_command
from trl_candidates import TrlCandidate

# One setting of TRL that hangs, or compiles for long, must leave time for the others.
_TRL_LIMIT_S = 180
_SHORTEST_USEFUL_S = 20


@dataclass(frozen=True)
class Bench:
    workload: Workload
    model: Path
    out: Path  # For what is worth keeping.
    scratch: Path  # For rows and checkpoints.
    deadline: float  # By time.monotonic().
    rehearsal: bool

    @property
    def run_dir(self) -> Path:
        return self.scratch / "nemo-like"

    def run_ours(self, overrides: list[str]) -> str | None:
        """Returns what went wrong, if anything. Microbatches and recomputation are the defaults."""
        workload = self.workload
        steps = workload.warmup_steps + workload.timed_steps
        options = [
            "device=cpu" if self.rehearsal else "device=cuda",
            "precision=bf16",
            "optim.lr=1e-6",
            "data.shuffle=false",
            f"cache_dir={self.scratch / 'cache'}",
            # A run that stops before its last step exports no model, which for 8B is 16 GB.
            f"trainer.stop_after={steps}",
            f"trainer.max_steps={steps + 1}",
            *workload.overrides(),
            *overrides,
        ]
        command = our_command(self.model, self._write(workload.rows()), self.run_dir, options)
        return self._run("nemo-like", command, self._seconds_left(), {})

    def measure_ours(self, overrides: list[str]) -> Measurement:
        return self._read("nemo-like", "nemo-like", self.run_ours(overrides))

    def measure_trl(self, number: int, candidate: TrlCandidate) -> Measurement:
        label, name, settings = (
            f"trl-{number}",
            f"TRL {number}: {candidate.name}",
            candidate.settings,
        )
        if self.rehearsal:
            settings = _for_cpu(settings)
        command = trl_command(
            self.model, self._write(candidate.rows), self.scratch / label, settings
        )
        limit_s = min(_TRL_LIMIT_S, self._seconds_left())
        allocator = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # Shapes vary.
        return self._read(label, name, self._run(label, command, limit_s, allocator))

    def _seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def _write(self, rows: list[Row]) -> Path:
        path = self.scratch / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def _run(self, label: str, command: list, limit_s: float, env: dict[str, str]) -> str | None:
        if limit_s < _SHORTEST_USEFUL_S:
            return "not tried: no time was left"
        log = self.out / f"{label}.log"
        log.write_text(f"$ {shlex.join(map(str, command))}\n")
        with log.open("a") as file:
            process = subprocess.Popen(
                command, stdout=file, stderr=file, env=os.environ | env, start_new_session=True
            )
        try:
            status = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            return f"stopped after {limit_s:.0f} s"
        finally:
            with suppress(ProcessLookupError):  # The next run needs all of the GPU's memory.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status == 0:
            return None
        if "out of memory" in log.read_text(errors="replace").lower():
            return "out of memory"
        return f"failed with status {status}; see {log.name}"

    def _read(self, label: str, name: str, problem: str | None) -> Measurement:
        metrics = self.scratch / label / "metrics.jsonl"
        if metrics.exists():
            shutil.copy(metrics, self.out / f"{label}.jsonl")
        if problem:
            return Measurement(name, problem)
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
        return from_steps(name, steps, self.workload.warmup_steps)


def _for_cpu(settings: dict) -> dict:
    """Liger's kernels and FlexAttention's backward pass need a GPU."""
    model = settings["model_init_kwargs"]
    if model["attn_implementation"] == "flex_attention":
        model = model | {"attn_implementation": "sdpa"}
    if settings.get("use_transformers_continuous_batching"):  # Or it takes half of the memory.
        small_cache = {"max_memory_percent": 0.02}
        settings = settings | {"transformers_continuous_batching_config": small_cache}
    return settings | {"use_liger_kernel": False, "model_init_kwargs": model}
