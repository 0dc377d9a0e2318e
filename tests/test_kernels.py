"""The hand-written forward and backward passes, against torch's own."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from nemo_like.engine import cpu_matmul, fused, kernels, lm_head

pytestmark = pytest.mark.in_process


def plain_attention(q, k, v, spans):
    outputs = []
    for (a, b), (c, d) in zip(pairwise(spans.queries), pairwise(spans.keys), strict=True):
        mask = torch.ones(b - a, d - c, dtype=torch.bool, device=q.device).tril(d - c - (b - a))
        heads_first = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
        outputs.append(scaled_dot_product_attention(*heads_first, mask, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1)


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    output = function(*inputs)
    torch.manual_seed(1)
    return output, *torch.autograd.grad(output, inputs, torch.randn(output.shape).to(output))


@pytest.mark.parametrize(
    ("queries", "keys"),
    [([1], [1]), ([7, 3, 5], [7, 3, 5]), ([4, 300, 1], [9, 650, 20]), ([600], [600])],
)
def test_portable_attention(device, queries, keys):
    torch.manual_seed(0)
    spans = kernels.Spans([0, *accumulate(queries)], [0, *accumulate(keys)], torch.device(device))
    q = torch.randn(sum(queries), 6, 16, device=device)
    k, v = torch.randn(2, sum(keys), 2, 16, device=device)
    got = with_gradients(lambda *x: kernels.portable_attention(*x, spans), q, k, v)
    expected = with_gradients(lambda *x: plain_attention(*x, spans), q, k, v)
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4)


def test_the_start_up_check_catches_a_mask_aligned_top_left():
    def top_left(q, k, v, spans):
        starts = zip(spans.keys, pairwise(spans.queries), strict=False)
        rows = torch.cat([torch.arange(key, key + b - a) for key, (a, b) in starts])
        square = kernels.Spans(spans.queries, spans.queries, spans.device)
        return plain_attention(q, k[rows], v[rows], square)

    cpu = torch.device("cpu")
    assert kernels.kernel_error(plain_attention, 64, cpu) < 0.03
    assert kernels.kernel_error(top_left, 64, cpu) > 0.3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dim", [8, 64, 128])
def test_flash_equals_the_portable_kernel_and_is_chosen(dim):
    cuda = torch.device("cuda", 0)
    assert kernels.kernel_error(kernels.flash_attention, dim, cuda) < 0.03
    assert kernels.choose_kernel(dim, torch.bfloat16, cuda) is kernels.flash_attention


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_lm_head_in_blocks(device, temperature, monkeypatch):
    monkeypatch.setitem(lm_head.BLOCK_ELEMENTS, device, 1)
    monkeypatch.setattr(lm_head, "KEPT_BYTES", 9 * 256 * 4)  # The first block of three.
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 16, device=device), torch.randn(704, 16, device=device)
    tokens = torch.tensor([0, 255, 256, 699, 5, 511, 512, 300, 300], device=device)

    def ours(hidden, weight):
        return torch.stack(lm_head.target_logprobs(hidden, weight, tokens, 700, temperature, True))

    def plain(hidden, weight):
        table = torch.distributions.Categorical(logits=hidden @ weight[:700].T / temperature)
        return torch.stack([table.log_prob(tokens), table.entropy()])

    got, expected = (with_gradients(function, hidden, weight) for function in (ours, plain))
    torch.testing.assert_close(got, expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_norm_and_swiglu(device, dtype, tolerance):
    torch.manual_seed(0)
    x, weight = torch.randn(7, 3, 32, device=device) + 1, torch.randn(32, device=device)
    pairs = [
        (lambda x, w: fused.rms_norm(x, w, 0.1), lambda x, w: torch.rms_norm(x, (32,), w, 0.1)),
        (
            lambda x, w: fused.swiglu(x + w),
            lambda x, w: silu((x + w)[..., :16]) * (x + w)[..., 16:],
        ),
    ]
    for ours, plain in pairs:
        got = [one.float() for one in with_gradients(ours, x.to(dtype), weight.to(dtype))]
        torch.testing.assert_close(
            got, with_gradients(plain, x, weight), atol=tolerance, rtol=tolerance
        )


@pytest.mark.parametrize("size", [(3, 40), (200, 40), (2, 5, 40)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_replaced_cpu_matmuls_round_once(size, dtype):
    torch.manual_seed(0)
    left, weight = torch.randn(size).to(dtype), torch.randn(*size[:-2], 40, 40).to(dtype)
    rights = [weight.mT, weight, weight[..., :7, :].mT]  # All start at one address.
    library = cpu_matmul.replace_kernels.__wrapped__(dtype)
    try:
        with cpu_matmul.constant_weights([weight]):
            products = [left @ right for right in rights]
            with pytest.raises(RuntimeError):
                left.double() @ weight.mT
    finally:
        library._destroy()
    exact = [(left.double() @ right.double()).to(dtype) for right in rights]
    torch.testing.assert_close(products, exact, rtol=torch.finfo(dtype).eps, atol=1e-5)
