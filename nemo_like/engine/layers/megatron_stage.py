"""One pipeline stage of a model of the five families, built on megatron's GPTModel.

GPTModel supplies what megatron's schedules and data parallelism expect of a model. Its embedding
and its forward pass are replaced, so that positions are explicit and only targets get logits.
"""

from collections.abc import Sequence
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from nemo_like.engine.layers.attention.kernel_choice import KernelNeeds, choose_kernel
from nemo_like.engine.layers.attention.pattern import AttentionPattern
from nemo_like.engine.layers.attention.rotary import RotaryEmbedding
from nemo_like.engine.layers.attention.self_attention import AttentionContext
from nemo_like.engine.layers.embedding import Embedding
from nemo_like.engine.layers.routing import Routing
from nemo_like.engine.layers.stage import Stage, stage_index
from nemo_like.engine.layers.transformer_layer import block_spec
from nemo_like.engine.topology import Topology
from nemo_like.models.families import MegatronArchitecture
from nemo_like.models.source import ModelSource
from nemo_like.planning.packing import round_up


class MegatronStage(Stage, GPTModel):
    architecture: MegatronArchitecture

    def __init__(
        self,
        config: TransformerConfig,
        source: ModelSource,
        topology: Topology,
        stage_layers: Sequence[int],
        chunk: int,
    ) -> None:
        architecture = source.architecture
        assert isinstance(architecture, MegatronArchitecture)
        index = stage_index(topology, chunk)
        GPTModel.__init__(
            self,
            config,
            block_spec(architecture, stage_layers[index]),
            vocab_size=round_up(architecture.vocab, topology.tp.size()),
            max_sequence_length=architecture.context,
            pre_process=index == 0,
            post_process=index == len(stage_layers) - 1,
            share_embeddings_and_output_weights=architecture.tied,
            position_embedding_type="none",  # Our attention applies the rotary embedding itself.
            vp_stage=chunk if config.virtual_pipeline_model_parallel_size else None,
        )
        self.to(topology.device)
        self.place(architecture, topology, stage_layers, chunk)
        for position, layer in enumerate(self.decoder.layers):
            layer.index_in_stage = position
        if self.pre_process:
            pad_id = source.hf_config.pad_token_id
            if pad_id is not None:
                pad_id %= architecture.vocab  # A negative id counts from the end, as in torch.
            table = self.embedding.word_embeddings.weight
            self.embedding.word_embeddings = Embedding(table, pad_id, topology)
        self.rotary = RotaryEmbedding(source.hf_config, topology.device)
        # This checks the attention kernel now, so that the first step does not have to.
        needs = KernelNeeds(architecture.head_dim, architecture.head_dim)
        choose_kernel(needs, config.params_dtype, topology.device)

    def tables(self) -> list[Any]:
        tables = []
        if self.pre_process:
            tables.append(self.embedding.word_embeddings)
        if self.post_process and self.output_layer.weight is not None:
            tables.append(self.output_layer)
        return tables

    def expert_stack(self, layer: int, name: str) -> tuple[nn.Module, Tensor]:
        experts = self.decoder.layers[layer - self.layer_range.start].mlp
        linear = experts.experts_fc2 if name.endswith("down_proj") else experts.experts_fc1
        return experts, linear.weight

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        pattern: AttentionPattern,
        padding: Tensor | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        hidden = None
        if input_ids is not None:
            hidden = self._embed(input_ids)
        context = AttentionContext(pattern, self.rotary(positions), routing)
        if padding is not None:
            padding = self.sequence_parallel_share(padding)[:, None]
        hidden = self.decoder(
            hidden, attention_mask=None, packed_seq_params=context, padding_mask=padding
        )
        if not self.post_process:
            return hidden
        if self.trained_head_rows is not None:
            self.trained_head_rows(self.head_weight)
        # In backward, both sum the gradient over TP, as each rank has a share of the vocabulary.
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden).squeeze(1)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden).squeeze(1)

    def _embed(self, input_ids: Tensor) -> Tensor:
        hidden = self.embedding.word_embeddings(input_ids)
        if self.training and not hidden.requires_grad:
            hidden.requires_grad_()  # Recomputation gives adapters no gradient otherwise.
        return hidden
