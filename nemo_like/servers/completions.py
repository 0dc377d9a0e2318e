"""Checking a server's completions, and turning them into samples.

A server may answer with success and yet have done less than it was asked for. Trained as they are,
such completions would give a wrong gradient without any sign of it.
"""

import numpy as np
from numpy.typing import NDArray

from nemo_like.engine.decoding.sequences import FinishedSequence
from nemo_like.interfaces import Sampling
from nemo_like.models.architecture import Architecture
from nemo_like.sample import Sample, Tokens
from nemo_like.servers.kinds import Completion, Server, ServerError

_TRIAL_PROMPT = np.arange(8, dtype=np.int32)
_TRIAL = Sampling(max_new_tokens=8, temperature=1.0, stop_ids=frozenset(), reports_routing=True)


async def checked_completions(
    model: Architecture, prompt: Tokens, count: int, sampling: Sampling, server: Server
) -> list[Completion]:
    """One request for the whole group, so that one server's cache serves its prompt."""
    completions = await server.complete(prompt, count, sampling)
    if len(completions) != count:
        raise ServerError(f"gave {len(completions)} completions in place of {count}")
    room = sampling.room_after(len(prompt))
    for completion in completions:
        length = len(completion.tokens)
        if not 0 < length == len(completion.logprobs) or not np.isfinite(completion.logprobs).all():
            raise ServerError("did not give a finite logprob for each token of a completion")
        if completion.truncated and length < room:
            raise ServerError(
                f"cut a completion off after {length} of {room} tokens. Give it a longer context "
                "and a larger cache"
            )
        if sampling.reports_routing and _routed_experts(model, prompt, completion) is None:
            raise ServerError(
                "did not report the experts that it chose. Set algorithm.replay_routing=false"
            )
    return completions


async def really_reports_routing(model: Architecture, server: Server) -> bool:
    """Some kernels choose the experts where the server cannot see it, and zeros are reported."""
    [completion] = await server.complete(_TRIAL_PROMPT, 1, _TRIAL)
    experts = _routed_experts(model, _TRIAL_PROMPT, completion)
    if experts is None:
        return False
    # With one expert for each token, a row of zeros may be true, but hardly many of them.
    of_prompt, of_decoding = np.split(experts, [len(_TRIAL_PROMPT)])
    return bool(of_prompt.any() and (of_decoding.any() or not len(of_decoding)))


def as_finished(
    model: Architecture, prompt: Tokens, completion: Completion, layers: list[int]
) -> FinishedSequence:
    """For a rank that holds these layers."""
    routing = None
    if completion.routing is not None:
        by_layer = completion.routing.reshape(-1, model.layers, model.experts_per_token)
        routing = by_layer[:, layers].reshape(len(by_layer), -1)
    sample = Sample.completed(
        prompt, completion.tokens, completion.logprobs, routing, completion.replies
    )
    # A server does not report the entropy, but this is an estimate of it.
    entropy = -float(completion.logprobs.sum(dtype=np.float64))
    return FinishedSequence(sample, len(completion.tokens), completion.truncated, entropy)


def _routed_experts(
    model: Architecture, prompt: Tokens, completion: Completion
) -> NDArray[np.int16] | None:
    """[tokens, layers with a router, top k]. None unless each token has k different experts."""
    shape = len(prompt) + len(completion.tokens) - 1, model.layers, model.experts_per_token
    if completion.routing is None or len(completion.routing) != np.prod(shape):
        return None
    experts = np.sort(completion.routing.reshape(shape)[:, model.routed_layers])
    is_valid = experts.min() >= 0 and experts.max() < model.experts and np.diff(experts).all()
    return experts if is_valid else None
