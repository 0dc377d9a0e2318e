"""The `trainer`, `optim` and `verify` keys: the steps that a job makes, whatever its algorithm."""

from dataclasses import dataclass

from nemo_like.config.fields import setting


@dataclass(frozen=True)
class TrainerConfig:
    """The size of a step, the length of the run, and when it stops. See docs/checkpoints.md."""

    batch_size: int = setting(
        16,
        "The rows in a step, over all ranks: samples in SFT, and prompts in GRPO. An epoch's last "
        "batch may be shorter.",
        low=1,
    )
    epochs: float = setting(
        1.0,
        "The number of passes over the training data. It may be a fraction, which is rounded up "
        "to a whole step.",
        low=1e-9,
    )
    max_steps: int | None = setting(
        None,
        "If set, the run has this many steps and takes as many epochs as it needs, whatever "
        "`trainer.epochs` says.",
        low=1,
    )
    validate_every: int = setting(
        0,
        "The run validates every this many steps. With 0 it validates only before training and at "
        "the end.",
        low=0,
    )
    recompute: bool | None = setting(
        None,
        "Whether to save memory by keeping only each layer's input, and computing the rest again "
        "in the backward pass.",
        automatic="true only on a GPU that is short of memory",
    )
    cuda_graphs: bool = setting(
        True, "Whether the built-in sampler replays its passes as CUDA graphs, where it can."
    )
    peak_tflops: float | None = setting(
        None,
        "The peak speed of one device in TFLOP/s, against which `train/mfu` is measured.",
        low=1e-6,
        automatic="the GPU's, if it is known",
    )
    profile_step: int | None = setting(
        None, "If set, the run writes a torch profiler trace of this step.", low=1
    )
    stop_after: int | None = setting(
        None,
        "If set, the run saves and exits after this step. The learning rate's schedule stays that "
        "of the whole run.",
        low=1,
    )
    stop_marker: str | None = setting(
        None,
        "A file to write when a signal stops the run unfinished. It holds the number of steps "
        "that this job made.",
    )
    max_skipped_updates: int = setting(
        5,
        "The run fails after this many steps in a row without an update, because their gradients "
        "were not finite.",
        low=1,
    )
    timeout_s: float = setting(
        1800.0,
        "The job fails after this many seconds without progress on any rank. A decoded token, a "
        "microbatch and a saved tensor each count as progress.",
        low=1,
        high=1e7,
    )


@dataclass(frozen=True)
class OptimConfig:
    """The AdamW optimizer, and the schedule of its learning rate."""

    lr: float | None = setting(
        None,
        "The peak learning rate. Each algorithm declares its own default.",
        low=0,
        automatic="2e-5 in SFT and 1e-6 in GRPO; ten times that with LoRA",
    )
    betas: list[float] = setting(
        [0.9, 0.999], "The decay rates of AdamW's two moments. Each must be at least 0 and below 1."
    )
    eps: float = setting(1e-8, "The term that AdamW adds to its denominator.", low=1e-30)
    weight_decay: float = setting(
        0.0, "AdamW's weight decay, which is not applied to norms and biases.", low=0
    )
    clip_grad: float = setting(
        1.0,
        "A gradient with a larger norm is scaled down to this norm. 0 turns clipping off.",
        low=0,
    )
    warmup_steps: int = setting(
        0,
        "The number of steps over which the learning rate rises linearly. In SFT the first has a "
        "rate of 0, as in transformers; if the algorithm samples, step k has k / (`warmup_steps` "
        "+ 1) of the peak.",
        low=0,
    )
    warmup_ratio: float = setting(
        0.0,
        "The warm-up as a share of the run's steps, in place of `optim.warmup_steps`. It is "
        "rounded up to a whole step.",
        low=0,
        high=1,
    )
    schedule: str = setting(
        "constant",
        "How the learning rate changes after the warm-up. `linear` and `cosine` decay over all "
        "the other steps. `wsd` stays at the peak, and decays along a cosine at the end.",
        choices=["constant", "linear", "cosine", "wsd"],
    )
    decay_ratio: float = setting(
        0.1,
        "The share of the run's steps over which `wsd` decays, rounded up to a whole step. It "
        "takes none from the warm-up.",
        low=0,
        high=1,
    )
    min_lr_ratio: float = setting(
        0.0,
        "The share of the peak rate that the decay ends at. As in transformers, `wsd` also starts "
        "its warm-up there.",
        low=0,
        high=1,
    )
    offload: bool = setting(
        False,
        "Whether to keep the master weights and the moments in host memory "
        "(docs/gpu.md#sizes-and-memory).",
    )

    @property
    def peak_lr(self) -> float:
        assert self.lr is not None  # A resolved config has one.
        return self.lr


@dataclass(frozen=True)
class VerifyConfig:
    """What `task=verify` compares with plain transformers. See docs/verify.md."""

    steps: int = setting(3, "The number of training steps that are compared.", low=1)
    shrink: bool = setting(
        False, "Whether to verify a small random model of the same kind in place of the real one."
    )
