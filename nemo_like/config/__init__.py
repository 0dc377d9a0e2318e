"""`Config`, the typed schema of a whole job, which is put together from one dataclass a section.

The sections are in data.py, model.py, lora.py, parallel.py, planning.py, sampler.py, training.py
and outputs.py, and algorithm.py has the base of each algorithm's own section. They declare each
key with `setting` from fields.py. checks.py refuses bad values, and `make docs` writes
docs/keys.md from the same fields. A config is frozen, so dotted.py derives a new one wherever a
key has to differ.
"""

from dataclasses import dataclass, field

from nemo_like.config.algorithm import REFERENCE, AlgorithmConfig
from nemo_like.config.data import DataConfig
from nemo_like.config.fields import not_a_setting, setting
from nemo_like.config.lora import LoraConfig
from nemo_like.config.model import ModelConfig
from nemo_like.config.outputs import CheckpointConfig, ExportConfig, LoggerConfig
from nemo_like.config.parallel import PackingConfig, ParallelConfig
from nemo_like.config.planning import PartitionConfig, PlanConfig
from nemo_like.config.sampler import SamplerConfig
from nemo_like.config.training import OptimConfig, TrainerConfig, VerifyConfig


@dataclass(frozen=True)
class Config:
    """The keys that belong to no section. See docs/configuration.md."""

    task: str = setting(
        "train",
        "What the job does. Besides training, it can score a model (docs/evaluation.md), estimate "
        "a job (docs/planning.md#taskplan), show the tokenised rows (docs/data.md), download and "
        "tokenise in advance (docs/cluster.md#nodes-without-a-network), check a layout "
        "(docs/verify.md) or convert a checkpoint (docs/export.md).",
        choices=["train", "eval", "plan", "preview", "prepare", "verify", "export"],
    )
    run_dir: str | None = setting(
        None,
        "The folder that the run writes to; the same folder given again resumes the run. Under "
        "SLURM and in sweeps the default is named after the job and its settings "
        "(docs/outputs.md#which-folder-a-job-gets).",
        automatic="a new folder under `outputs/`",
    )
    cache_dir: str | None = setting(
        None,
        "The folder for tokenised data, whose default follows `XDG_CACHE_HOME`. If you set it, "
        "downloads go there too, instead of to the Hugging Face cache.",
        automatic="`~/.cache/nemo-like`",
    )
    seed: int = setting(
        0,
        "This seeds the shuffling of rows and the sampling of completions.",
        low=0,
        high=2**32 - 1,
    )
    device: str = setting(
        "auto",
        "Where the model runs. `auto` is CUDA if each local rank has a GPU "
        "(docs/gpu.md#choosing-the-device).",
        choices=["auto", "cuda", "cpu"],
    )
    precision: str = setting(
        "auto",
        "The number format of the model: `bf16` keeps fp32 master weights and gradients, and "
        "`auto` is bf16 where the hardware has it, or else fp32. A CPU without bf16 instructions "
        "multiplies bf16 values in fp32.",
        choices=["auto", "bf16", "fp32"],
    )
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    packing: PackingConfig = field(default_factory=PackingConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    rollout: SamplerConfig = field(default_factory=SamplerConfig)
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

    @property
    def learning_rate(self) -> float:
        """optim.lr, or else the algorithm's default."""
        if self.optim.lr is not None:
            return self.optim.lr
        needs = self.algorithm.needs
        return needs.lora_lr if self.lora.rank else needs.lr

    @property
    def has_reference_model(self) -> bool:
        """Under LoRA the reference is the model itself, with its adapters off."""
        return REFERENCE in self.algorithm.needs.frozen_models and not self.lora.rank
