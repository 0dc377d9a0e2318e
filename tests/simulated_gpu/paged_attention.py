"""What stands in for the Triton kernel of decoding. It takes one completion at a time."""

import sys
from types import SimpleNamespace

import torch

from tests.simulated_gpu import state
from tests.simulated_gpu.operators import as_one_kernel


def _attend(q, k, v, pages, table, positions, options):
    assert all(map(state.on_gpu, (q, k, v, *pages, table, positions)))
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and table.dtype == torch.int32
    if state.thread.graph:
        state.thread.graph.will_write(*pages)
    with state.unobserved():
        rows = zip(q, k, v, table[: len(q)], positions.tolist(), strict=False)
        return torch.stack([_attend_one(*row, pages, options) for row in rows])


def _attend_one(q, k, v, table_row, position, pages, options):
    page_tokens, prompt_length = pages.keys.size(2), table_row[0].item()
    slots = (table_row[1:, None] * page_tokens + torch.arange(page_tokens)).flatten()
    own_slots = slots[prompt_length + -prompt_length % page_tokens :]
    slots = torch.cat([slots[:prompt_length], own_slots[: position + 1 - prompt_length]])
    assert len(slots) == position + 1
    keys, values = (x.flatten(1, 2) for x in pages)
    keys[:, slots[-1]], values[:, slots[-1]] = k, v
    seen = slots[-(options.window or len(slots)) :]
    scores = q.float().unflatten(0, (len(k), -1)) @ keys[:, seen].float().mT
    scores *= options.score_scale(q.size(1))
    if options.soft_cap:
        scores = options.soft_cap * (scores / options.soft_cap).tanh()
    log_sums = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        log_sums = log_sums.logaddexp(options.sinks.float().view(log_sums.shape))
    return ((scores - log_sums).exp() @ values[:, seen].float()).flatten(0, 1).to(q.dtype)


def install():
    stand_in = SimpleNamespace(attend=as_one_kernel(_attend, "paged_attention"))
    sys.modules["nemo_like.engine.decoding.paged.triton_kernel"] = stand_in
