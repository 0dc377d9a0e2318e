"""megatron-core's GPTModel, as the pipeline stage that this rank holds."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from nemo_like.config import ParallelConfig
from nemo_like.engine.layers.attention import AttentionContext, Rotary, Visibility
from nemo_like.engine.layers.embedding import Embedding
from nemo_like.engine.layers.kernels import choose_kernel
from nemo_like.engine.layers.trained_rows import TrainedRows
from nemo_like.engine.layers.transformer_layer import block_spec
from nemo_like.engine.topology import Topology
from nemo_like.models.families import Architecture
from nemo_like.models.source import ModelSource
from nemo_like.planning.packing import round_up


def transformer_config(
    architecture: Architecture,
    parallel: ParallelConfig,
    dtype: torch.dtype,
    recompute: bool,
) -> TransformerConfig:
    layout = "E" + "|".join("t" * count for count in parallel.stage_layers or []) + "L"
    recomputation = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    experts = {
        "num_moe_experts": architecture.experts,
        "moe_ffn_hidden_size": architecture.ffn,
        "expert_model_parallel_size": parallel.ep,
    }
    interleaving = {
        "virtual_pipeline_model_parallel_size": parallel.vpp,
        # Batched, two stages' activations and gradients share a channel and get swapped.
        "batch_p2p_comm": False,
        "overlap_p2p_comm": True,
    }
    return TransformerConfig(
        num_layers=architecture.layers,
        hidden_size=architecture.hidden,
        ffn_hidden_size=architecture.ffn,
        num_attention_heads=architecture.heads,
        num_query_groups=architecture.kv_heads,
        kv_channels=architecture.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=architecture.norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=architecture.qkv_bias,
        qk_layernorm=architecture.qk_norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=parallel.tp,
        pipeline_model_parallel_size=parallel.pp,
        context_parallel_size=parallel.cp,
        expert_tensor_parallel_size=1,
        sequence_parallel=parallel.sequence_parallel,
        pipeline_model_parallel_layout=layout if parallel.pp > 1 else None,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        transformer_impl="local",
        gradient_accumulation_fusion=True,  # Weight gradients go straight into the fp32 buffer.
        batch_p2p_sync=False,  # It would wait for the device after every exchange between stages.
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # The only one that variable lengths allow.
        calculate_per_token_loss=True,  # Gradients are summed over microbatches, CP and DP.
        **(experts if architecture.experts else {}),
        **(interleaving if parallel.vpp > 1 else {}),
        **(recomputation if recompute else {}),
    )


class Stage(GPTModel):
    """Takes explicit positions, and ends in hidden states: only targets ever get logits."""

    _has_trained_rows = False

    def __init__(
        self,
        config: TransformerConfig,
        source: ModelSource,
        topology: Topology,
        stage_layers: Sequence[int],
        chunk: int,
    ) -> None:
        architecture, index = source.architecture, chunk * topology.pp.size() + topology.pp.rank()
        super().__init__(
            config,
            block_spec(architecture, stage_layers[index]),
            vocab_size=round_up(architecture.vocab, topology.tp.size()),
            max_sequence_length=architecture.context,
            pre_process=index == 0,
            post_process=index == len(stage_layers) - 1,
            share_embeddings_and_output_weights=architecture.tied,
            position_embedding_type="none",
            vp_stage=chunk if config.virtual_pipeline_model_parallel_size else None,
        )
        self.to(topology.device)
        self.architecture, self.topology = architecture, topology
        if self.pre_process:
            pad_id = source.hf_config.pad_token_id
            pad_id = None if pad_id is None else pad_id % architecture.vocab
            table = self.embedding.word_embeddings.weight
            self.embedding.word_embeddings = Embedding(table, pad_id, topology)
        first_layer = sum(stage_layers[:index])
        self.layer_range = range(first_layer, first_layer + stage_layers[index])
        self.rotary = Rotary(source.hf_config, topology.device)
        self.kernel = choose_kernel(architecture.head_dim, config.params_dtype, topology.device)

    def setup_embeddings_and_output_layer(self) -> None:
        """Only mark the two copies of a tied embedding: each is loaded from the file."""
        if self.share_embeddings_and_output_weights and self.pre_process != self.post_process:
            weight: Any = self.shared_embedding_or_output_weight()
            weight.shared_embedding = True  # A bucket of its own, so both copies shard alike.
            weight.shared = self.post_process  # Counted once in the gradient norm.

    def train_token_rows(self, tokens: Sequence[int]) -> None:
        """Under LoRA, train these rows of the frozen embedding and LM head."""
        for table in self._tables():
            table.trained_rows = TrainedRows(table.weight, tokens, self.topology.tp.rank())
        self._has_trained_rows = True
        self.setup_embeddings_and_output_layer()

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        """The weight whose gradient megatron sums over the two stages that hold a tied table."""
        if not (tables := self._tables()):
            return None
        return tables[0].trained_rows.weight if self._has_trained_rows else tables[0].weight

    def _tables(self) -> list[Any]:
        """The modules that hold this stage's embedding and LM head, which may be the same."""
        tables = [self.embedding.word_embeddings] if self.pre_process else []
        if self.post_process and self.output_layer.weight is not None:
            tables.append(self.output_layer)
        return tables

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        visibility: Visibility,
        padding: Tensor | None = None,
    ) -> Tensor:
        """Activations for the next stage; from the last stage, [tokens, hidden] on each TP rank."""
        hidden = None if input_ids is None else self._embed(input_ids)
        hidden = self.decoder(
            hidden,
            attention_mask=None,
            packed_seq_params=AttentionContext(visibility, self.kernel, self.rotary(positions)),
            padding_mask=None if padding is None else self._own_rows(padding)[:, None],
        )
        if not self.post_process:
            return hidden
        if self.head_rows is not None:
            self.head_rows(self.head_weight)
        # Both sum the gradient over TP, where each rank holds a share of the vocabulary.
        if self.config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(hidden).squeeze(1)
        return tensor_parallel.copy_to_tensor_model_parallel_region(hidden).squeeze(1)

    def _embed(self, input_ids: Tensor) -> Tensor:
        hidden = self.embedding.word_embeddings(input_ids)
        if self.training and not hidden.requires_grad:
            hidden.requires_grad_()  # Recomputation gives adapters no gradient otherwise.
        return hidden

    def _own_rows(self, rows: Tensor) -> Tensor:
        tp = self.topology.tp
        return rows.chunk(tp.size())[tp.rank()] if self.config.sequence_parallel else rows

    @property
    def head_weight(self) -> Tensor:
        """This TP rank's rows of the LM head, padding rows included."""
        return self._tables()[-1].weight

    @property
    def head_rows(self) -> TrainedRows | None:
        return self._tables()[-1].trained_rows if self._has_trained_rows else None
