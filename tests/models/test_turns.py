"""Episodes on layers that keep other things than plain keys between two turns."""

import numpy as np
import pytest
import torch

from tests import reference
from tests.harness import each_on_ranks, layout
from tests.models.test_routing_replay import TOP_K, WEIGHTS, own_choices
from tests.test_turns import assert_plays_like, play


def _token_by_token(model, row):
    """LongRoPE computes everything again when a sequence outgrows its short frequencies."""
    ids, logprobs = torch.tensor([row["input_ids"]]), []
    for position in np.flatnonzero(np.array(row["labels"]) >= 0):
        logprobs.append(model(ids[:, :position]).logits[0, -1].log_softmax(-1)[ids[0, position]])
    return torch.stack(logprobs)


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["qwen3_5_text", "gemma4_shared", "phi3"], "dp=1"),
        (["qwen3_next", "gpt_oss", "deepseek_v3"], "pp=2 dp=2 ep=2"),
    ],
)
def test_a_reply_continues_from_the_cache(base, family, device, names, settings, subtests):
    common = [f"device={device}", *layout(settings)]
    jobs = {name: [*base, *family(name).overrides, *common] for name in names}
    for name, ranks in each_on_ranks(play, jobs).items():
        with subtests.test(name):
            held, computed = ranks[-1]
            model = reference.load(family(name).folder)
            if name == "phi3":
                assert_plays_like(model, held, logprobs=_token_by_token)
            else:
                assert_plays_like(model, held, computed)
            for trajectory in held.values() if name in WEIGHTS else ():
                sample = trajectory.sample
                of_last_layer = own_choices(model, sample.input_ids.tolist())[:-1, -1]
                np.testing.assert_array_equal(np.sort(sample.routing[:-1, -TOP_K:]), of_last_layer)
