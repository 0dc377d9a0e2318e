"""The blockwise divergence against whole logits, on seeded random heads."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_like.engine.layers import lm_head
from nemo_like.engine.layers.divergence import HeadInput, target_divergences


def random_head(rng, targets, rows):
    width = rng.randint(1, 9)
    hidden = (torch.randn(targets, width) * rng.choice([0.1, 1, 8])).requires_grad_()
    weight = torch.randn(rows, width, requires_grad=True)
    bias = rng.choice([None, torch.randn(rows, requires_grad=True)])
    for trained in (weight, bias):
        if trained is not None:
            trained.main_grad = torch.zeros_like(trained)
    transform = lm_head.LogitTransform(rng.choice([1.0, 0.3]), rng.choice([None, 4.0]), bias)
    return HeadInput(hidden, weight, transform)


def whole_logprobs(head, rows, temperature):
    hidden, weight, transform = head
    logits = hidden.double() @ weight.double().T
    if transform.bias is not None:
        logits = logits + transform.bias
    logits = logits * transform.scale
    if transform.soft_cap:
        logits = (logits / transform.soft_cap).tanh() * transform.soft_cap
    return (logits[:, :rows] / temperature).log_softmax(-1)


@pytest.mark.parametrize("seed", range(40))
def test_values_and_gradients_equal_those_of_whole_logits(seed, monkeypatch):
    monkeypatch.setattr(lm_head, "WIDEST_BLOCK", 256)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    targets, rows = rng.choice([0, 1, 7, 30]), rng.choice([2, 255, 256, 257, 1000])
    student = random_head(rng, targets, rows + rng.choice([0, 40]))
    teacher = random_head(rng, targets, rows)
    reverse, temperature = rng.random() < 0.5, rng.choice([1.0, 0.5, 2.0])
    weights = torch.randn(targets)

    got = target_divergences(student, teacher, reverse, temperature)
    (got * weights).sum().backward()
    p, q = (whole_logprobs(head, rows, temperature) for head in (teacher, student))
    if reverse:
        p, q = q, p
    expected = (p.exp() * (p - q)).sum(-1)

    torch.testing.assert_close(got, expected.float(), rtol=1e-4, atol=1e-4)
    bias = student.transform.bias
    trained = [student.hidden, student.weight, *([] if bias is None else [bias])]
    gradients = torch.autograd.grad((expected * weights).sum(), trained)
    for tensor, gradient in zip(trained, gradients, strict=True):
        found = getattr(tensor, "main_grad", tensor.grad)
        assert (found - gradient).norm() <= 1e-4 * gradient.norm() + 1e-4
    assert teacher.hidden.grad is None and not teacher.weight.main_grad.any()


def test_the_lm_head_merges_many_blocks_as_it_goes(monkeypatch):
    monkeypatch.setattr(lm_head, "WIDEST_BLOCK", 256)
    torch.manual_seed(0)
    rows = 70 * 256
    head, tokens = random_head(random.Random(0), 9, rows), torch.randint(rows, (9,))
    got = lm_head.target_logprobs(*head[:2], tokens, rows, 0.7, True, transform=head.transform)
    table = whole_logprobs(head, rows, 0.7).float()
    torch.testing.assert_close(got, (table[range(9), tokens], -(table.exp() * table).sum(1)))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.elements = max(self.elements, tensor.numel())
        return result


def test_no_tensor_grows_with_the_vocabulary():
    largest = []
    for rows in (20_000, 60_000):
        rng = random.Random(0)
        student, teacher = random_head(rng, 100, rows), random_head(rng, 100, rows)
        with LargestTensor() as mode:
            target_divergences(student, teacher, reverse=False).sum().backward()
        largest.append(mode.elements)
    assert largest == [100 * lm_head.WIDEST_BLOCK] * 2
