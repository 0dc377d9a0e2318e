"""The figures of the GPU benchmarks, and how they stand against the project's targets."""

import math
from dataclasses import dataclass, replace

SFT_SHARE_OF_PEAK = 0.40
SFT_RATIO_TO_TRL = 1.5
GRPO_RATIO_TO_TRL = 4
LORA_TOKENS_PER_S = 12_500


@dataclass(frozen=True)
class Measurement:
    name: str
    problem: str | None = None  # Why there are no figures.
    tokens_per_s: float = 0.0
    peak_gb: float = 0.0
    first_loss: float | None = None
    share_of_peak: float | None = None


def from_steps(name: str, steps: list[dict], warmup_steps: int) -> Measurement:
    """Reads the rows of a metrics.jsonl. The peak of memory includes the warm-up."""
    # TRL marks the steps in which it compiled. A long run would hardly notice them.
    timed = [step for step in steps[warmup_steps:] if not step.get("compiled")]
    if not timed:
        return Measurement(name, "no step after the warm-up")
    # A run that diverges skips updates, so its speed is not that of training.
    if any(not _is_finite(step["train/loss"]) for step in steps):
        return Measurement(name, "the loss is not finite")
    seconds = sum(step["time/step_s"] for step in timed)
    share = None
    if "train/mfu" in timed[0]:
        share = sum(step["train/mfu"] * step["time/step_s"] for step in timed) / seconds
    return Measurement(
        name,
        tokens_per_s=sum(step["train/tokens"] for step in timed) / seconds,
        peak_gb=steps[-1]["memory/peak_gb"],
        first_loss=steps[0]["train/loss"],
        share_of_peak=share,
    )


def _is_finite(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)


def fastest(measurements: list[Measurement]) -> Measurement | None:
    finished = [one for one in measurements if not one.problem]
    return max(finished, key=lambda one: one.tokens_per_s, default=None)


def with_share_of_peak(theirs: Measurement, ours: Measurement) -> Measurement:
    """In SFT both sides train the same rows, so a token is worth the same model FLOPs to each."""
    if theirs.problem or ours.share_of_peak is None:
        return theirs
    share = ours.share_of_peak * theirs.tokens_per_s / ours.tokens_per_s
    return replace(theirs, share_of_peak=share)


def table(measurements: list[Measurement]) -> str:
    lines = [
        "| Run | Tokens/s | Share of the bf16 peak | Peak memory, GB | First loss |",
        "|---|---|---|---|---|",
    ]
    for one in measurements:
        if one.problem:
            lines.append(f"| {one.name} | {one.problem} | | | |")
            continue
        share = "" if one.share_of_peak is None else f"{one.share_of_peak:.1%}"
        figures = f"{one.tokens_per_s:,.0f} | {share} | {one.peak_gb:.2f} | {one.first_loss:.3f}"
        lines.append(f"| {one.name} | {figures} |")
    return "\n".join(lines)


def comparison(ours: Measurement, theirs: list[Measurement]) -> str:
    best = fastest(theirs)
    if best is None:
        return "No run of TRL finished, so there is nothing to compare with."
    finished = sum(not one.problem for one in theirs)
    text = f"{finished} of TRL's {len(theirs)} runs finished. The fastest is **{best.name}**."
    if not ours.problem:
        text += f" nemo-like has {ours.tokens_per_s / best.tokens_per_s:.2f} times its tokens/s."
    return text


def sft_verdicts(ours: Measurement, theirs: list[Measurement]) -> dict[str, str]:
    share = speed = memory = None
    if ours.share_of_peak is not None:
        share = ours.share_of_peak >= SFT_SHARE_OF_PEAK
    best = fastest(theirs)
    if best is not None and not ours.problem:
        speed = ours.tokens_per_s >= SFT_RATIO_TO_TRL * best.tokens_per_s
        memory = ours.peak_gb <= best.peak_gb
    return {
        f"{SFT_SHARE_OF_PEAK:.0%} of the bf16 peak": _verdict(share),
        f"{SFT_RATIO_TO_TRL} times the tokens/s of TRL's fastest run": _verdict(speed),
        "No more memory than that run": _verdict(memory),
    }


def grpo_verdicts(ours: Measurement, theirs: list[Measurement]) -> dict[str, str]:
    speed, best = None, fastest(theirs)
    if best is not None and not ours.problem:
        speed = ours.tokens_per_s >= GRPO_RATIO_TO_TRL * best.tokens_per_s
    return {f"{GRPO_RATIO_TO_TRL} times the tokens/s of TRL's fastest run": _verdict(speed)}


def lora_verdicts(ours: Measurement) -> dict[str, str]:
    speed = None if ours.problem else ours.tokens_per_s > LORA_TOKENS_PER_S
    return {f"More than {LORA_TOKENS_PER_S:,} tokens/s": _verdict(speed)}


def _verdict(met: bool | None) -> str:
    if met is None:
        return "not measured"
    return "met" if met else "missed"
