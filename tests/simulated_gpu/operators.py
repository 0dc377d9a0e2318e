"""Operators that only CUDA has, or that behave differently there, with the demands they make."""

from functools import partial
from itertools import pairwise

import torch

from tests.simulated_gpu import state

aten = torch.ops.aten


def _add_product_in_fp32(total, left, right, out_dtype, *, out):
    assert left.dtype == right.dtype == torch.bfloat16
    assert total.dtype == out.dtype == out_dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), out=out)


def _batched_product_in_fp32(left, right, out_dtype):
    assert left.dtype == right.dtype == torch.bfloat16 and out_dtype == torch.float32
    return torch.bmm(left.float(), right.float())


def _grouped_product(left, right, ends, *options):
    """torch has one kernel for bf16. Otherwise it reads the groups and loops over them."""
    assert len(ends) < 1024
    if left.dtype != torch.bfloat16:
        state.synchronise()
        state.launches["mm"] += len(ends)
    product = aten._grouped_mm.default(left, right, ends, *options)
    if right.dim() == 2:  # Some GPUs leave the result of an empty group unwritten.
        product[ends.diff(prepend=ends.new_zeros(1)) == 0] = torch.nan
    return product


def _product(operator, left, right):
    """A GPU sums in fp32 and rounds once. So does a CPU without bf16, but far more slowly."""
    if left.dtype == right.dtype == torch.bfloat16:
        return operator(left.float(), right.float()).bfloat16()
    return operator(left, right)


CUDA_KERNELS = {
    aten.mm.default: partial(_product, aten.mm.default),
    aten.bmm.default: partial(_product, aten.bmm.default),
    aten.addmm.dtype_out: _add_product_in_fp32,
    aten.bmm.dtype: _batched_product_in_fp32,
    aten._grouped_mm.default: _grouped_product,
}


def as_one_kernel(function, name):
    """What `function` does in between is neither launched nor allocated."""

    def kernel(*args, **kwargs):
        with state.thread_state(in_kernel=True):
            result = function(*args, **kwargs)
        state.launch(name)
        if state.thread.graph:
            state.thread.graph.add(function, args, kwargs, result)
        for tensor in state.tensors_in(result):
            state.put_on_gpu(tensor)
        return result

    return kernel


def _normalise(x, weight, eps):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


def _normalise_backward(grad, x, weight, eps):
    with torch.enable_grad():
        inputs = x.detach().requires_grad_(), weight.detach().requires_grad_()
        return torch.autograd.grad(_normalise(*inputs, eps), inputs, grad)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return as_one_kernel(_normalise, "rms_norm")(x, weight, eps)

    @staticmethod
    def backward(ctx, grad):
        kernel = as_one_kernel(_normalise_backward, "rms_norm_backward")
        return *kernel(grad, *ctx.saved_tensors, ctx.eps), None


def rms_norm(x, normalized_shape, weight=None, eps=None):
    """One kernel on CUDA, which keeps only its input."""
    assert tuple(normalized_shape) == x.shape[-1:] and weight.dtype == x.dtype
    return _RmsNorm.apply(x, weight, eps)


def _flash_mask(query_count, key_count, most_keys, causal, before, after):
    """Which keys each query sees. The last query is level with the last key."""
    distance = torch.arange(key_count - query_count, key_count)[:, None] - torch.arange(key_count)
    seen = torch.ones_like(distance, dtype=torch.bool)
    if causal:
        after = 0
    if before is not None and 0 <= before < most_keys:
        seen &= distance <= before
    if after is not None and 0 <= after < most_keys:
        seen &= -distance <= after
    assert seen.any(1).all()  # The real kernel gives such a query a log-sum of +inf.
    return seen


def _flash_scale(q, scale=None, **_):
    return q.size(-1) ** -0.5 if scale is None else scale


def _flash_sequences(
    q, k, v, arguments, scale=None, window_size_left=None, window_size_right=None, **others
):
    """Each sequence's rows, its inputs in fp32 with the heads first, and its scores."""
    query_starts, key_starts, most_queries, most_keys, dropout, causal = arguments[:6]
    assert all(value is None for value in others.values())
    assert not dropout and key_starts[-1] == len(k)
    assert all(map(state.on_gpu, (q, k, v, query_starts, key_starts)))
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16
    assert q.size(-1) % 8 == 0 and q.size(-1) <= 256 and q.size(1) % k.size(1) == 0
    assert k.shape == v.shape and k.size(-1) == q.size(-1)
    for tensor in (q, k, v):  # The kernel reads 16 bytes at a time.
        assert tensor.stride(2) == 1 and tensor.storage_offset() % 8 == 0
        assert tensor.stride(0) % 8 == tensor.stride(1) % 8 == 0
    assert query_starts.dtype == key_starts.dtype == torch.int32 and query_starts[-1] == len(q)
    assert query_starts.diff().max() <= most_queries and key_starts.diff().max() <= most_keys
    group = q.size(1) // k.size(1)
    spans = zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    for query_span, key_span in spans:
        rows, columns = slice(*query_span), slice(*key_span)
        queries = q[rows].float().transpose(0, 1)
        keys = k[columns].float().transpose(0, 1).repeat_interleave(group, 0)
        values = v[columns].float().transpose(0, 1).repeat_interleave(group, 0)
        scores = queries @ keys.mT * _flash_scale(q, scale)
        seen = _flash_mask(
            *scores.shape[1:], most_keys, causal, window_size_left, window_size_right
        )
        yield rows, columns, queries, keys, values, scores.where(seen, -torch.inf)


def _flash_forward(q, k, v, *arguments, **options):
    output, log_sums = torch.empty_like(q), torch.empty(q.size(1), len(q))
    for rows, _, _, _, values, scores in _flash_sequences(q, k, v, arguments, **options):
        output[rows] = (scores.softmax(-1) @ values).transpose(0, 1)
        log_sums[:, rows] = scores.logsumexp(-1)
    return output, log_sums, torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(grad, q, k, v, output, log_sums, *arguments, **options):
    """Like the real one, it trusts the output and the sums that it is given."""
    assert log_sums.is_contiguous() and log_sums.shape == (q.size(1), len(q))
    assert grad.shape == output.shape == q.shape and grad.dtype == output.dtype == q.dtype
    assert output.stride(-1) == 1 and log_sums.dtype == torch.float32
    q_grad, k_grad, v_grad = (torch.zeros(x.shape, dtype=x.dtype) for x in (q, k, v))

    def summed_over_groups(by_head):
        return by_head.unflatten(0, (k.size(1), -1)).sum(1).transpose(0, 1)

    for rows, columns, queries, keys, values, scores in _flash_sequences(
        q, k, v, arguments, **options
    ):
        weights = (scores - log_sums[:, rows, None]).exp()
        output_grad = grad[rows].float().transpose(0, 1)
        weights_grad = output_grad @ values.mT
        centred = weights_grad - (output_grad * output[rows].transpose(0, 1)).sum(-1, keepdim=True)
        scores_grad = weights * centred * _flash_scale(q, **options)
        q_grad[rows] = (scores_grad @ keys).transpose(0, 1)
        k_grad[columns] = summed_over_groups(scores_grad.mT @ queries)
        v_grad[columns] = summed_over_groups(weights.mT @ output_grad)
    return q_grad, k_grad, v_grad


_library = torch.library.Library("aten", "IMPL")


def install():
    # torch's varlen operator hides these two from a dispatch mode.
    _library.impl("_flash_attention_forward", _flash_forward, "CPU")
    _library.impl("_flash_attention_backward", _flash_backward, "CPU")
    # tests/test_compiled.py runs the real compiler.
    torch.compile = lambda function, **options: as_one_kernel(function, "compiled")
