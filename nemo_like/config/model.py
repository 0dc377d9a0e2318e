"""The `model` keys: which model a job starts from."""

from dataclasses import dataclass

from nemo_like.config.fields import setting


@dataclass(frozen=True)
class ModelConfig:
    """The model that the job starts from. See docs/models.md."""

    name: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A model or a PEFT adapter, as a name on the Hugging Face hub or as a folder. A cached "
        "copy is used without asking the hub.",
    )
    revision: str | None = setting(
        None,
        "A branch, tag or commit on the hub. A resumed run stays on the commit that it began with.",
        automatic="`main`",
    )
    implementation: str = setting(
        "auto",
        "Whose layers are used. `auto` takes megatron's for the five families that they "
        "implement, and transformers' for every other model.",
        choices=["auto", "megatron", "transformers"],
    )
    trust_remote_code: bool = setting(
        False, "Whether the model's repository may run its own tokenizer code."
    )
    router_aux_coef: float = setting(
        0.0, "The weight of the load-balancing loss in a mixture of experts.", low=0
    )
    add_tokens: list[str] = setting(
        [],
        "Special tokens to add to the tokenizer. Their rows of the embedding and the LM head start "
        "as the mean row, and are trained under LoRA too.",
    )
