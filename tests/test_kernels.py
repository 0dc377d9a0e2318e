"""The hand-written forward and backward passes, against torch's own."""

import logging
from unittest.mock import Mock

import pytest
import torch
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import rotate_half

from nemo_like.engine.cpu import matmul as cpu_matmul
from nemo_like.engine.decoding.kv_cache import KVCache
from nemo_like.engine.decoding.paged.pages import Place, slots_of
from nemo_like.engine.decoding.paged.portable import LengthBuckets
from nemo_like.engine.decoding.patterns import Decode, Prefill, PrefillPlace
from nemo_like.engine.layers import fast_kernel, lm_head
from nemo_like.engine.layers.attention.portable import portable_attention
from nemo_like.engine.layers.attention.rotary import split_and_rotate
from nemo_like.engine.layers.attention.sequences import AttentionOptions, PackedSequences
from nemo_like.engine.layers.norm import rms_norm
from nemo_like.engine.layers.swiglu import swiglu
from nemo_like.planning.decoding import CacheSize
from tests.test_attention import plain_attention

pytestmark = pytest.mark.in_process


def with_gradients(function, *inputs):
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    output = function(*inputs)
    torch.manual_seed(1)
    output.backward(torch.randn(output.shape).to(output))
    return output, *(x.grad for x in inputs)


def test_scores_near_200_keep_their_digits_in_training_and_in_decoding(device):
    """Qwen2's biases of queries and keys give such scores."""
    torch.manual_seed(0)
    q, k, v = torch.randn(40, 4, 128), *torch.randn(2, 40, 2, 128)
    bias = torch.zeros(128).index_fill_(0, torch.arange(4), 24)
    q, k, v = (x.bfloat16().to(device) for x in (q + bias, k + bias, v))
    sequences = PackedSequences([0, 40], [0, 40], q.device)
    options = AttentionOptions()
    expected = plain_attention(q, k, v, sequences, options)
    cache = KVCache(CacheSize(3, 1, 3), q.device)
    prefill = Prefill(cache, [PrefillPlace(slots_of([1, 2])[:30], 0, range(1))], 30)
    places = [Place(30, [1, 2], [3])]
    cache.page_table.fill(places)
    decoded = [prefill.attend(0, q[:30], k[:30], v[:30], options)]
    for done in range(10):
        token = (x[30 + done][None] for x in (q, k, v))
        position = torch.tensor([30 + done], device=device)
        decode = Decode(cache, LengthBuckets(places, q.device), 1, position)
        decoded.append(decode.attend(0, *token, options))
    trained = portable_attention(q, k, v, sequences, options)
    assert fast_kernel.relative_error([trained], [expected]) < 0.005
    assert fast_kernel.relative_error(decoded, expected.split([30] + [1] * 10)) < 0.005


def _no_compiler(x):
    raise RuntimeError("Failed to find C compiler.\nMore lines")


@pytest.mark.parametrize(
    ("fast_form", "warning"),
    [
        (lambda x: x + x, ""),
        (lambda x: 2.5 * x, "Doubling is off by 25% in the start-up check"),
        (lambda x: x * torch.nan, "Doubling is off by nan%"),
        (_no_compiler, "Doubling failed (RuntimeError: Failed to find C compiler.) in the"),
    ],
)
def test_a_fast_kernel_runs_only_once_it_has_matched(fast_form, warning, monkeypatch):
    logger, fast_form = Mock(spec=logging.Logger), Mock(side_effect=fast_form)
    monkeypatch.setattr(fast_kernel, "logger", logger)
    kernel, x = (
        fast_kernel.FastKernel(lambda x: 2 * x, fast_form),
        torch.ones(3, dtype=torch.bfloat16),
    )
    assert kernel(x).tolist() == [2] * 3 and fast_form.call_count == 0
    assert fast_kernel.approve("Doubling", [kernel], lambda: [kernel(x)], x.device) == (not warning)
    assert kernel(x).tolist() == kernel(x.float()).tolist() == [2] * 3
    assert fast_form.call_count == (1 if warning else 2)
    said = [call.args[0] % call.args[1:] for call in logger.warning.call_args_list]
    assert [text[: len(warning)] for text in said] == ([warning] if warning else [])


@pytest.mark.parametrize("with_norm", [False, True])
def test_rotation_equals_transformers(device, with_norm):
    torch.manual_seed(0)
    heads, norms = torch.randn(7, 2, 5, 16, device=device), torch.randn(2, 16, device=device)
    angles = torch.randn(7, 1, 1, 8, device=device).repeat(1, 1, 1, 2)
    signs = torch.tensor([-1] * 8 + [1] * 8, device=device)

    def ours(heads, q_norm=None, k_norm=None):
        table = angles.cos(), signs * angles.sin()
        return torch.cat(split_and_rotate(heads, q_norm, k_norm, table, 0.1), dim=1)

    def plain(heads, *norms):
        q, k, v = heads.split([3, 1, 1], dim=2)
        if norms:
            q, k = torch.rms_norm(q, (16,), norms[0], 0.1), torch.rms_norm(k, (16,), norms[1], 0.1)
        q, k = (x * angles.cos() + rotate_half(x) * angles.sin() for x in (q, k))
        return torch.cat([x.flatten(1, 2) for x in (q, k, v)], dim=1)

    inputs = (heads, *norms) if with_norm else (heads,)
    got, expected = (with_gradients(function, *inputs) for function in (ours, plain))
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize(
    ("scale", "soft_cap", "bias_is"),
    [(1, None, None), (0.25, None, None), (1, 3, None), (1, None, "frozen"), (2, 5, "trained")],
)
def test_lm_head_in_blocks(device, temperature, scale, soft_cap, bias_is, monkeypatch):
    monkeypatch.setitem(lm_head.BLOCK_ELEMENTS, device, 1)
    monkeypatch.setattr(lm_head, "KEPT_BYTES", 9 * 256 * 4)  # The first block of three.
    torch.manual_seed(0)
    hidden, weight = torch.randn(9, 16, device=device), torch.randn(704, 16, device=device)
    tokens = torch.tensor([0, 255, 256, 699, 5, 511, 512, 300, 300], device=device)
    weight.requires_grad_().main_grad = torch.ones_like(weight)
    bias = torch.randn(704, device=device) * bool(bias_is)
    if bias_is == "trained":
        bias.requires_grad_().main_grad = torch.ones_like(bias)
    transform = lm_head.LogitTransform(scale, soft_cap, bias if bias_is else None)

    def ours(hidden):
        arguments = hidden, weight, tokens, 700, temperature, True
        return torch.stack(lm_head.target_logprobs(*arguments, transform=transform))

    def plain_logits(hidden, weight, bias):
        logits = scale * (hidden @ weight.T + bias)[:, :700]
        return soft_cap * torch.tanh(logits / soft_cap) if soft_cap else logits

    def plain(*inputs):
        table = torch.distributions.Categorical(logits=plain_logits(*inputs) / temperature)
        return torch.stack([table.log_prob(tokens), table.entropy()])

    got = [*with_gradients(ours, hidden), weight.main_grad - 1]
    if bias_is == "trained":
        got.append(bias.main_grad - 1)
    expected = with_gradients(plain, hidden, weight, bias)
    torch.testing.assert_close(got, expected[: len(got)], atol=5e-5, rtol=1e-4)
    with torch.no_grad():
        logits = lm_head.whole_logits(hidden, weight, 700, Mock(size=lambda: 1), transform)
        torch.testing.assert_close(logits, plain_logits(hidden, weight, bias))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_norm_and_swiglu(device, dtype, tolerance):
    torch.manual_seed(0)
    x, weight = torch.randn(7, 3, 32, device=device) + 1, torch.randn(32, device=device)
    pairs = [
        (lambda x, w: rms_norm(x, w, 0.1), lambda x, w: torch.rms_norm(x, (32,), w, 0.1)),
        (
            lambda x, w: swiglu(x + w),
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
