"""The `checkpoint`, `export` and `logger` keys: what a run leaves behind."""

from dataclasses import dataclass

from nemo_like.config.fields import setting

ORIGINS = "_origins_"  # The section of a run's config.yaml that says where its values came from.


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are saved, and which are kept. See docs/checkpoints.md."""

    every: int = setting(
        0,
        "The run saves every this many steps, and 0 turns that off. The last step is always saved.",
        low=0,
    )
    minutes: float = setting(
        30.0,
        "The run also saves once this many minutes have passed since its last save. 0 turns that "
        "off.",
        low=0,
    )
    keep: int = setting(2, "The number of newest checkpoints that are kept.", low=1)
    buffer_gb: float = setting(
        4.0,
        "The most host memory that a save in the background sets aside, in GiB for each rank "
        "(docs/checkpoints.md#saving).",
        low=0,
    )
    best: str | None = setting(
        None,
        "A validation metric whose best checkpoint is kept too, and exported to `hf-best/`: "
        "`val/loss` in SFT, or one such as `val/reward` in GRPO "
        "(docs/checkpoints.md#the-best-checkpoint).",
    )
    load: str | None = setting(
        None,
        "The checkpoint that `task=export` and `task=eval` read: `latest`, `best`, a step or a "
        "checkpoint's folder.",
        automatic="the newest",
    )


@dataclass(frozen=True)
class ExportConfig:
    """How the trained model is written as a Hugging Face folder. See docs/export.md."""

    dir: str | None = setting(
        None,
        "The folder that the model is written to. By default `task=export` writes a checkpoint "
        "that `checkpoint.load` names, or one older than `hf/`, to `hf-step-NNNNNN/`.",
        automatic="`hf/` in `run_dir`",
    )
    dtype: str = setting(
        "auto",
        "The dtype of the exported weights, where `source` is that of the starting model. `auto` "
        "is the source's dtype if that gives the very model that was validated, and otherwise "
        "fp32 (docs/export.md#the-dtype).",
        choices=["auto", "source", "bf16", "fp16", "fp32"],
    )
    shard_gb: float = setting(
        2.0,
        "The size of the safetensors files that the weights are split into, in GB of 10⁹ bytes.",
        low=0,
    )


@dataclass(frozen=True)
class LoggerConfig:
    """What is logged, and where. See docs/outputs.md#wandb."""

    mode: str = setting(
        "auto",
        "Whether wandb logs online, offline or not at all. With `auto`, wandb's own settings and "
        "your login decide.",
        choices=["auto", "offline", "disabled"],
    )
    also: list[str] = setting(
        [],
        "Further loggers, which get the same metrics. Each needs the pip extra of its name "
        "(docs/outputs.md#tensorboard-and-mlflow).",
        choices=["tensorboard", "mlflow"],
    )
    project: str | None = setting(
        None,
        "The wandb project that the run belongs to, and by default its MLflow experiment.",
        automatic="`WANDB_PROJECT`, or else `nemo-like`",
    )
    entity: str | None = setting(
        None, "The wandb user or team that owns the run.", automatic="your default in wandb"
    )
    name: str | None = setting(
        None,
        "The run's name in wandb and MLflow.",
        automatic="`WANDB_NAME`, or else the name of `run_dir`",
    )
    timeout_s: float = setting(
        20.0,
        "The seconds to wait for wandb before logging offline instead. At its end a run waits "
        "three times this for its loggers.",
        low=1,
    )
    rollouts_every: int = setting(
        10,
        "An algorithm that samples logs some of its rollouts every this many steps. 0 turns that "
        "off.",
        low=0,
    )
