"""A table of token embeddings in one of transformers' models, split by rows over TP."""

import torch.distributed as dist
from torch import Tensor, nn

from nemo_like.engine.layers.embedding import look_up_own_rows
from nemo_like.engine.layers.transformers_stage.collectives import sum_over_ranks


class ParallelEmbedding(nn.Embedding):
    tp: dist.ProcessGroup

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(self.weight, nn.Parameter):  # The table is another stage's.
            return self.weight.new_zeros(*input.shape, self.embedding_dim)
        partial = look_up_own_rows(self, input.flatten(), self.padding_idx, self.tp.rank())
        return sum_over_ranks(partial, self.tp).unflatten(0, input.shape)
