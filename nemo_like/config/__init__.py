"""The typed schema of every setting, with its default. docs/configuration.md explains each key."""

from dataclasses import dataclass, field

from nemo_like.config.algorithm import REFERENCE, AlgorithmConfig
from nemo_like.config.data import DataConfig
from nemo_like.config.fields import bounded, not_a_setting, one_of
from nemo_like.config.planning import PartitionConfig, PlanConfig


@dataclass
class ModelConfig:
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str | None = None
    trust_remote_code: bool = False
    router_aux_coef: float = bounded(0.0, 0)


@dataclass
class ParallelConfig:
    tp: int = bounded(1, 1)
    pp: int = bounded(1, 1)
    cp: int = bounded(1, 1)
    dp: int | None = bounded(None, 1)
    ep: int = bounded(1, 1)
    vpp: int = bounded(1, 1)
    sp: bool = True
    stage_layers: list[int] | None = None

    @property
    def replica_size(self) -> int:
        """The ranks that work on one microbatch."""
        return self.tp * self.pp * self.cp

    @property
    def sequence_parallel(self) -> bool:
        return self.sp and self.tp > 1

    @property
    def pad_multiple(self) -> int:
        """Each sample pads to this, so that CP's zigzag and SP split it evenly."""
        return (2 * self.cp if self.cp > 1 else 1) * (self.tp if self.sequence_parallel else 1)


@dataclass
class PackingConfig:
    name: str = one_of("packed", "padded")
    max_tokens: int | None = bounded(None, 1)
    rows: int | None = bounded(None, 1)
    share_prompts: bool = True


@dataclass
class TrainerConfig:
    batch_size: int = bounded(16, 1)
    epochs: float = bounded(1.0, 1e-9)
    max_steps: int | None = bounded(None, 1)
    validate_every: int = bounded(0, 0)
    recompute: bool | None = None
    peak_tflops: float | None = bounded(None, 1e-6)
    profile_step: int | None = bounded(None, 1)
    stop_after: int | None = bounded(None, 1)
    stop_marker: str | None = None
    max_skipped_updates: int = bounded(5, 1)
    timeout_s: float = bounded(1800.0, 1, 1e7)


@dataclass
class OptimConfig:
    lr: float | None = bounded(None, 0)
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = bounded(1e-8, 1e-30)
    weight_decay: float = bounded(0.0, 0)
    clip_grad: float = bounded(1.0, 0)
    warmup_steps: int = bounded(0, 0)
    schedule: str = one_of("constant", "linear", "cosine")
    offload: bool = False

    @property
    def peak_lr(self) -> float:
        assert self.lr is not None  # Config fills it in.
        return self.lr


@dataclass
class LoraConfig:
    rank: int = bounded(0, 0)
    alpha: float | None = bounded(None, 1e-6)
    targets: list[str] = field(default_factory=lambda: ["attention", "mlp"])
    tokens: list[int] | None = None

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0


@dataclass
class VerifyConfig:
    steps: int = bounded(3, 1)
    shrink: bool = False


@dataclass
class CheckpointConfig:
    every: int = bounded(0, 0)
    minutes: float = bounded(30.0, 0)
    keep: int = bounded(2, 1)
    buffer_gb: float = bounded(4.0, 0)
    best: str | None = None
    load: str | None = None


@dataclass
class ExportConfig:
    dir: str | None = None
    dtype: str = one_of("auto", "source", "bf16", "fp16", "fp32")
    shard_gb: float = bounded(2.0, 0)


@dataclass
class LoggerConfig:
    mode: str = one_of("auto", "offline", "disabled")
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    timeout_s: float = bounded(20.0, 1)
    rollouts_every: int = bounded(10, 0)


@dataclass
class Config:
    task: str = one_of("train", "eval", "plan", "preview", "prepare", "verify", "export")
    run_dir: str | None = None
    cache_dir: str | None = None
    seed: int = bounded(0, 0, 2**32 - 1)
    device: str = one_of("auto", "cuda", "cpu")
    precision: str = one_of("auto", "bf16", "fp32")
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    packing: PackingConfig = field(default_factory=PackingConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    data: DataConfig = field(default_factory=DataConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    verify: VerifyConfig = field(default_factory=VerifyConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)

    # The dotted keys that the user set, on the command line or in a recipe. It is not a setting.
    given: frozenset[str] = not_a_setting(frozenset())

    def __post_init__(self) -> None:
        if self.optim.lr is None:
            self.optim.lr = self._default_lr()

    def _default_lr(self) -> float | None:
        if type(self.algorithm) is AlgorithmConfig:  # The bare schema, before one is chosen.
            return None
        needs = self.algorithm.needs
        return needs.lora_lr if self.lora.rank else needs.lr

    @property
    def new_tokens(self) -> int:
        """The most that sampling adds to a row."""
        return self.algorithm.needs.new_tokens

    @property
    def has_reference_model(self) -> bool:
        """Under LoRA the reference is the model itself, with its adapters off."""
        return REFERENCE in self.algorithm.needs.frozen_models and not self.lora.rank
