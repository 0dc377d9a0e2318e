"""What the rest of this package asks of an inference server, and the table of their kinds.

To add a kind, write a class with `Server`'s methods, and list it here and in `rollout.name`.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import Store
from transformers import PreTrainedConfig

from nemo_like.interfaces import Sampling
from nemo_like.sample import Tokens

_KINDS = {"sglang": "nemo_like.servers.sglang:SglangServer"}


class ServerError(Exception):
    """One server has failed. The text continues a sentence that begins with the server's name."""


@dataclass(frozen=True)
class ServerFacts:
    device: str
    is_fp32: bool
    ranks: int  # Each of them receives the weights.
    longest_sample: int  # In tokens, the completion included.
    reports_routing: bool


@dataclass(frozen=True)
class Completion:
    tokens: Tokens
    logprobs: NDArray[np.float32]
    truncated: bool
    weights_label: str  # What `receive_weights` was last told.
    # If it was asked for: for all tokens but the last, each layer's experts. It is flat.
    routing: NDArray[np.int16] | None
    replies: Sequence[slice] = ()  # In an episode, the parts of `tokens` that tools gave.


@dataclass(frozen=True)
class ServerSetup:
    """What a server that the job starts is to be."""

    model: Path
    text_config: PreTrainedConfig
    has_tokenizer: bool
    trust_remote_code: bool
    device: str
    precision: str
    tp: int
    reports_routing: bool
    host: str
    port: int
    key: str  # It must not be on the command line, which every user of the machine can read.
    private_dir: Path  # Only this user can read it.
    options: Mapping[str, Any]
    longest_sample: int = 0  # In tokens, the completion included.


class Server(Protocol):
    """A client for one server. Any failure of a request is a `ServerError`."""

    KEY_VARIABLE: ClassVar[str]  # Where the user puts the key of running servers.
    ENVIRONMENT: ClassVar[Mapping[str, str]]  # What a trainer needs in order to send it weights.
    url: str

    def __init__(self, url: str, key: str | None) -> None: ...

    @staticmethod
    def check_options(options: Mapping[str, Any]) -> None:
        """Raise a UserError for `rollout.options` that the job cannot pass on."""

    @staticmethod
    def command(setup: ServerSetup) -> tuple[list[str], dict[str, str]]:
        """The arguments of `rollout.program`, and what to add to its environment."""

    async def is_ready(self) -> bool:
        """Whether it has finished starting. This alone never raises."""

    async def is_working(self) -> bool:
        """Whether it has the requests that we are waiting for, and is making progress with them."""

    async def describe(self) -> ServerFacts: ...

    async def complete(self, prompt: Tokens, count: int, sampling: Sampling) -> list[Completion]:
        """The logprobs are over the whole vocabulary, at the sampling's temperature."""

    async def logprobs(self, tokens: Tokens) -> NDArray[np.float32]:
        """Of each token but the first."""

    async def join_group(self, host: str, port: int, size: int, backend: str) -> None:
        """Join a process group as its ranks from 1 on. Rank 0 has a store at this address."""

    def group_store(self, store: Store, backend: str) -> Store:
        """The part of that store in which the server looks for rank 0."""

    async def leave_group(self, backend: str) -> None: ...

    async def begin_update(self) -> None: ...

    async def receive_weights(
        self, tensors: Mapping[str, Tensor], label: str, backend: str
    ) -> None:
        """Take these tensors from one broadcast of their bytes, end to end."""

    async def end_update(self) -> None:
        """Afterwards, nothing that the old weights computed is in its cache."""


def server_kind(name: str) -> type[Server]:
    return pkgutil.resolve_name(_KINDS[name])
