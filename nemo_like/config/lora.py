"""The `lora` keys: which weights a job trains."""

from dataclasses import dataclass

from nemo_like.config.fields import setting


@dataclass(frozen=True)
class LoraConfig:
    """Training low-rank adapters instead of all weights. See docs/lora.md."""

    rank: int = setting(
        0, "The rank of the adapters. With 0 there are none, and all weights are trained.", low=0
    )
    alpha: float | None = setting(
        None,
        "An adapter's output is multiplied by alpha / rank.",
        low=1e-6,
        automatic="twice `lora.rank`",
    )
    targets: list[str] = setting(
        ["attention", "mlp"],
        "The parts of the model that get adapters. In a model with tied tables, `embedding` and "
        "`head` both mean the one table.",
        choices=("attention", "mlp", "experts", "embedding", "head"),
    )
    tokens: list[int] | None = setting(
        None,
        "The ids of the tokens whose rows in the embedding and the LM head are trained too.",
        automatic="the special tokens that are targets in the data",
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0
