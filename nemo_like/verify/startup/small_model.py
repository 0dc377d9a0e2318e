"""The small random model of the check, its samples, and what transformers computes for them.

Everything here follows from fixed seeds. So each rank makes its own copy, in a folder of its own,
and the ranks need neither a shared file system nor to send each other any weights.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_like.algorithms.plain import PlainScores
from nemo_like.config import Config
from nemo_like.config.dotted import with_settings
from nemo_like.config.lora import LoraConfig
from nemo_like.config.model import ModelConfig
from nemo_like.errors import RunError
from nemo_like.models.adapters import InitialAdapters
from nemo_like.models.shrink import VOCAB, shrunk_config, write_random_model
from nemo_like.models.skeleton import text_config
from nemo_like.models.source import ModelSource, open_model
from nemo_like.sample import Sample, SampleSet, Tokens
from nemo_like.verify.plain_model import PlainModel, PlainResult

# For each set of samples: its shared prefix, and their lengths. A small model's windows are 8, and
# its LongRoPE switches at 24.
_SETS = ((0, (35, 5, 18)), (11, (21, 14)), (19, (26, 30)))
_FEWEST_LAYERS = 4
_LORA_RANK = 4
_ADAPTER_SPREAD = 0.05


class SmallModel:
    """`config` is the job's, with the model and the precision replaced."""

    def __init__(self, config: Config, source: ModelSource) -> None:
        self.source = source
        self.config = with_settings(config, {"precision": "fp32", "lora": _small_lora(config)})
        self.plain = PlainModel(self.config, source, torch.float32)
        self.adapters = self._randomise_adapters()
        self._expected: dict[int, PlainResult] = {}

    def sample_sets(self, draw: int) -> list[SampleSet]:
        """Each draw has other tokens. All of them are targets."""
        rng = np.random.default_rng(draw)
        sets = []
        for prefix, lengths in _SETS:
            shared = random_tokens(rng, prefix)
            samples = []
            for length in lengths:
                ids = np.concatenate([shared, random_tokens(rng, length - prefix)])
                samples.append(Sample(ids, ids))
            sets.append(SampleSet(samples, prefix, together=True))
        return sets

    def expected(self, draw: int) -> PlainResult:
        """The logprobs, and the gradients of their mean cross-entropy."""
        if draw not in self._expected:
            samples = []
            for sample_set in self.sample_sets(draw):
                samples += [sample for sample in sample_set.samples if isinstance(sample, Sample)]
            target_count = sum(sample.target_count for sample in samples)

            def loss(number: int, scores: PlainScores) -> Tensor:
                return -scores.logprobs / target_count

            self._expected[draw] = self.plain.differentiate(samples, loss, 1.0)
        return self._expected[draw]

    @torch.no_grad()
    def _randomise_adapters(self) -> InitialAdapters:
        """New adapters change nothing, and half of their tensors would have no gradient."""
        values = {}
        if self.config.lora.rank:
            generator = torch.Generator().manual_seed(0)
            for name, adapter in self.plain.trained.items():
                adapter.add_(_ADAPTER_SPREAD * torch.randn(adapter.shape, generator=generator))
                values[name] = adapter.detach()
        shapes = {name: tuple(value.shape) for name, value in values.items()}
        return InitialAdapters(shapes, self.config.seed, values)


def random_tokens(rng: np.random.Generator, count: int) -> Tokens:
    """None is 0, which in a small model stands for every special token."""
    return rng.integers(1, VOCAB, count, dtype=np.int32)


def _small_lora(config: Config) -> LoraConfig:
    lora = config.lora
    if not lora.rank:
        return lora
    tokens = [] if lora.tokens == [] else [1, VOCAB - 1]  # On the first TP rank and on the last.
    return replace(lora, rank=_LORA_RANK, alpha=None, tokens=tokens)


def write_small_model(config: Config, real: ModelSource, folder: Path) -> ModelSource:
    """It has a layer for each pipeline stage, and is read back as the real one will be."""
    parallel = config.parallel
    layers = min(real.architecture.layers, max(parallel.pp * parallel.vpp, _FEWEST_LAYERS))
    small_config = shrunk_config(text_config(real.hf_config), layers, parallel.tp, parallel.ep)
    small_config.tie_word_embeddings = real.architecture.tied  # The real files may have overruled.
    try:
        write_random_model(small_config, folder)
    except OSError as error:
        raise RunError(
            f"The check before step 1 cannot write its small model ({error}). Set TMPDIR to a "
            "folder that has room."
        ) from None
    return open_model(ModelConfig(str(folder), implementation="transformers"), folder, weights=True)
