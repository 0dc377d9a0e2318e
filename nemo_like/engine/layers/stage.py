"""One pipeline stage, as the rest of the engine sees it, whoever's layers it is made of.

`megatron_stage.py` and `transformers_stage/` are the two kinds. They share the handling of the
model's two ends here, so that tied tables and what LoRA trains in them work alike in both.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import MegatronModule
from torch import Tensor, nn

from nemo_like.engine.layers.adapters import TableAdapter
from nemo_like.engine.layers.attention.pattern import AttentionPattern
from nemo_like.engine.layers.lm_head import LogitTransform
from nemo_like.engine.layers.routing import Routing
from nemo_like.engine.layers.token_rows import TrainedTokenRows
from nemo_like.engine.topology import Topology
from nemo_like.models.architecture import Architecture


def stage_index(topology: Topology, chunk: int) -> int:
    """Among all stages of the model."""
    return chunk * topology.pp.size() + topology.pp.rank()


class Stage(MegatronModule):
    """Consecutive layers of the model. With interleaving, a rank holds one for each `chunk`.

    In megatron's words, the first stage has `pre_process` set and the last has `post_process`. A
    "table" is the embedding or the LM head. Under LoRA it may have `trained_rows` and an `adapter`.
    """

    def place(
        self,
        architecture: Architecture,
        topology: Topology,
        stage_layers: Sequence[int],
        chunk: int,
    ) -> None:
        self.architecture = architecture
        self.topology = topology
        index = stage_index(topology, chunk)
        self.pre_process = index == 0
        self.post_process = index == len(stage_layers) - 1
        self.vp_stage = chunk if self.config.virtual_pipeline_model_parallel_size else None
        first_layer = sum(stage_layers[:index])
        self.layer_range = range(first_layer, first_layer + stage_layers[index])

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        pattern: AttentionPattern,
        padding: Tensor | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        """Returns the next stage's input or, from the last stage, [tokens, hidden] on each TP rank.

        Only the first stage takes `input_ids`. The others have been given their input by
        `set_input_tensor`. `padding` marks the tokens that the routers' balancing loss leaves out.
        """
        raise NotImplementedError

    def tables(self) -> list[Any]:
        """The modules that hold this stage's tables. If both are here and tied, there is one."""
        raise NotImplementedError

    def named_tables(self) -> dict[str, Any]:
        """By the name of the tensor that each one holds."""
        model = self.architecture
        names = []
        if self.pre_process or (self.post_process and model.tied):
            names.append(model.embedding)
        if self.post_process and not model.tied:
            names.append(model.head)
        return dict(zip(names, self.tables(), strict=True))

    def expert_stack(self, layer: int, name: str) -> tuple[nn.Module, Tensor]:
        """The module that runs one of a layer's stacks of experts, and this rank's part of it."""
        raise NotImplementedError

    def weight_users(self) -> dict[nn.Module, list[nn.Parameter]]:
        """For each module, the weights that must have been gathered over DP when it is called."""
        return {module: list(module.parameters(recurse=False)) for module in self.modules()}

    def stored_buffers(self) -> dict[str, Tensor]:
        """The tensors of the model's files that this stage needs and does not train, by name."""
        return {}

    def finish_gradients(self) -> None:
        """Called once megatron has summed the gradients over the replicas."""
        for table in self.tables():
            if not hasattr(table, "adapter"):
                continue
            if self.topology.tp.size() > 1:
                dist.all_reduce(table.adapter.lora_A.main_grad, group=self.topology.tp)
            if self._shares_table:  # megatron does this for only one weight.
                for factor in table.adapter.parameters():
                    dist.all_reduce(factor.main_grad, group=parallel_state.get_embedding_group())

    @property
    def _shares_table(self) -> bool:
        """Whether it holds a copy of a tied table, whose other copy is on another stage."""
        return self.share_embeddings_and_output_weights and self.pre_process != self.post_process

    def setup_embeddings_and_output_layer(self) -> None:
        """megatron's version also copies one table to the other. Here both are loaded."""
        self.mark_tied(self.shared_embedding_or_output_weight())

    def mark_tied(self, weight: Any) -> None:
        """Mark a weight of a table, if the first and the last stage each hold a copy of it."""
        if self._shares_table:
            weight.shared_embedding = True  # It gets its own bucket, so both copies shard alike.
            weight.shared = self.post_process  # The gradient norm leaves this copy out.

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        """The weight whose gradient megatron sums over the two stages that hold a tied table."""
        tables = self.tables()
        if not tables:
            return None
        return getattr(tables[0], "trained_rows", tables[0]).weight

    def sequence_parallel_share(self, by_token: Tensor) -> Tensor:
        if not self.topology.sequence_parallel:
            return by_token
        tp = self.topology.tp
        return by_token.chunk(tp.size())[tp.rank()]

    @property
    def head_weight(self) -> Tensor:
        """This TP rank's rows of the LM head, padding rows included."""
        return self.tables()[-1].weight

    @property
    def logit_transform(self) -> LogitTransform:
        return LogitTransform(adapter=self._head_adapter)

    @property
    def _head_adapter(self) -> TableAdapter | None:
        return getattr(self.tables()[-1], "adapter", None)

    @property
    def trained_head_rows(self) -> TrainedTokenRows | None:
        return getattr(self.tables()[-1], "trained_rows", None)
