"""A rank holds its share of the weights, and never builds a whole table or all of the experts."""

import gc

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import reference
from tests.harness import layout, on_ranks

WIDE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 64, "vocab_size": 2048}


class LargestTensor(TorchDispatchMode):
    """Views do not count: a file that is mapped into memory is read only where it is used."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        is_new = not any(result.alias_info for result in operator._schema.returns)
        if is_new and isinstance(output, torch.Tensor) and not output.is_meta:
            self.elements = max(self.elements, output.numel())
        return output


def _live_elements():
    gc.collect()
    sizes = {}
    for value in gc.get_objects():
        if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
            storage = value.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes() // 4
    return sum(sizes.values())


def _load_again(engine):
    """A frozen reference is loaded just as the policy is, and has no optimizer's state."""
    before = _live_elements()
    with LargestTensor() as largest:
        frozen = engine.model.starting_model()
    assert frozen.model.stages
    return _live_elements() - before, largest.elements


def test_a_rank_holds_only_its_share(base, family):
    model = family("gpt_oss", num_local_experts=16, **WIDE)
    sizes = [weight.numel() for weight in reference.load(model.folder).parameters()]
    settings = layout("tp=2 pp=2 ep=2 parallel.stage_layers=[2,2]")
    for held, largest in on_ranks(_load_again, *base, *model.overrides, *settings):
        assert 1 <= held / (sum(sizes) / 4) < 1.02  # Each TP rank has the norms and the routers.
        assert largest == max(sizes) / 2  # A table is as large as a layer's stacked experts.
