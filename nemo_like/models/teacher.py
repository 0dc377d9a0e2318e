"""What a teacher must have in common with its student: the tokens, and the parallel layout.

Everything else may differ, its family and the padding of its vocabulary included.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nemo_like.config.parallel import ParallelConfig
from nemo_like.errors import UserError
from nemo_like.models.architecture import Architecture
from nemo_like.models.layout import check_layout, split_layers
from nemo_like.models.source import ModelSource

_KEYS = {"model.name": "algorithm.teacher", "model.revision": "algorithm.teacher_revision"}


@contextmanager
def about_teacher() -> Iterator[None]:
    """The checks of a model name the policy's keys. In this block they name the teacher's."""
    try:
        yield
    except UserError as error:
        message = str(error)
        for key, teacher_key in _KEYS.items():
            message = message.replace(key, teacher_key)
        if not message.startswith("algorithm.teacher"):
            message = f"algorithm.teacher: {message}"
        raise UserError(message) from None


def require_same_tokens(other: ModelSource, policy: ModelSource) -> None:
    """Each id must stand for the same token in both. Rows past the last token are padding."""
    tokenizers = other.shared_tokenizer, policy.shared_tokenizer
    if tokenizers[0] is None or tokenizers[1] is None:
        sizes = other.architecture.vocab, policy.architecture.vocab
        if sizes[0] != sizes[1]:
            raise UserError(
                f"{other.name} has a vocabulary of {sizes[0]:,}, and {policy.name} of "
                f"{sizes[1]:,}. Only their tokenizers can tell padding from other tokens, so put a "
                "tokenizer in both folders."
            )
        return
    differing = tokenizers[0].get_vocab().items() ^ tokenizers[1].get_vocab().items()
    if ids := {index for _, index in differing}:
        first = min(ids)
        if ids <= set(policy.architecture.added_tokens):
            raise UserError(
                f"{other.name} does not have the tokens of model.add_tokens, such as "
                f"{_token(policy, first)}, so it cannot teach them. First train it with the same "
                "list, or remove model.add_tokens."
            )
        raise UserError(
            f"{other.name} has other tokens than {policy.name}, at {len(ids):,} id(s). Id {first} "
            f"is {_token(other, first)} in the one and {_token(policy, first)} in the other. Use "
            "two models that have the same tokenizer."
        )


def _token(source: ModelSource, index: int) -> str:
    assert source.shared_tokenizer is not None
    token = source.shared_tokenizer.convert_ids_to_tokens(index)
    return "no token" if token is None else repr(token)


def check_layouts(
    parallel: ParallelConfig, student: Architecture, teacher: Architecture | None
) -> None:
    """EP splits the experts of whichever model has them."""
    if teacher is None:
        check_layout(parallel, student)
        return
    without_ep = replace(parallel, ep=1)
    check_layout(without_ep if teacher.experts and not student.experts else parallel, student)
    with about_teacher():
        check_layout(replace(without_ep, stage_layers=None), teacher)


def frozen_layout(parallel: ParallelConfig, model: Architecture) -> ParallelConfig:
    """The policy's layout, with the stages of a second model that only runs forward."""
    counts = split_layers(replace(parallel, stage_layers=None), model, target_share=0.0)
    return replace(parallel, stage_layers=counts)
