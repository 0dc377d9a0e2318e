"""One pipeline stage of any of transformers' causal language models.

A model's forward pass does more than call its layers: it scales, builds positions, and picks each
layer's arguments. So every stage runs it from the start, skips the layers before its own, puts in
the hidden state that it received, and leaves where the next stage's layers or the LM head begin.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from nemo_like.engine.layers.attention.pattern import AttentionPattern
from nemo_like.engine.layers.lm_head import LogitTransform
from nemo_like.engine.layers.routing import Routing
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.layers.transformers_stage import collectives
from nemo_like.engine.layers.transformers_stage.attention import ATTENTION_IMPLEMENTATION
from nemo_like.engine.layers.transformers_stage.context import ForwardPass, current_pass, set_to
from nemo_like.engine.layers.transformers_stage.embedding import ParallelEmbedding
from nemo_like.engine.layers.transformers_stage.experts import EXPERTS_IMPLEMENTATION
from nemo_like.engine.layers.transformers_stage.fused import fuse_operators
from nemo_like.engine.layers.transformers_stage.layer import adapt_layer, depend_on
from nemo_like.engine.layers.transformers_stage.operators import (
    map_hidden,
    replace_forward,
    swap_in,
    wrap_forward,
)
from nemo_like.engine.layers.transformers_stage.routers import show_routing, watch_routers
from nemo_like.engine.layers.transformers_stage.token_mixing import rotate_by_sample_length
from nemo_like.engine.layers.transformers_stage.weights import allocate_weights
from nemo_like.engine.topology import Topology
from nemo_like.models.outline import skipped_layer
from nemo_like.models.skeleton import build_skeleton, create_buffers
from nemo_like.models.source import ModelSource
from nemo_like.models.structure import TransformersArchitecture

SMALL_GRADIENT = 2**18  # In elements.


class _StageOutput(Exception):
    """Leaves the model's forward pass where this stage's part of it ends."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class TransformersStage(Stage):
    """The code around the layers sees all of a CP rank's tokens, even under SP."""

    architecture: TransformersArchitecture
    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        config: TransformerConfig,
        source: ModelSource,
        topology: Topology,
        stage_layers: Sequence[int],
        chunk: int,
    ) -> None:
        super().__init__(config)
        self.place(source.architecture, topology, stage_layers, chunk)
        architecture = self.architecture
        self.share_embeddings_and_output_weights = architecture.tied
        self._received: Tensor | None = None

        model = build_skeleton(source.hf_config, config.params_dtype)
        model.config._attn_implementation = ATTENTION_IMPLEMENTATION
        model.config._experts_implementation = EXPERTS_IMPLEMENTATION
        create_buffers(model)
        self.model = model
        self._outer_modules = []
        for name, module in model.named_modules():
            if self._layer_of(f"{name}.") is None:
                self._outer_modules.append(module)
        self._adapt_layers()
        self._adapt_outer_modules()
        self.router_balance = watch_routers(model, architecture)
        show_routing(self.layers, self.layer_range, architecture)
        held = {name for name in model.state_dict() if self._holds(name)}
        self.shares = allocate_weights(model, architecture, held, topology)
        self.to(topology.device)
        self.setup_embeddings_and_output_layer()

    def train(self, mode: bool = True) -> "TransformersStage":
        """The model stays in eval mode: dropout would make the result depend on the layout."""
        self.training = mode
        return self

    def set_input_tensor(self, received: Tensor | list[Tensor]) -> None:
        self._received = received[0] if isinstance(received, list) else received

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        pattern: AttentionPattern,
        padding: Tensor | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        if input_ids is None:
            input_ids = torch.zeros_like(positions)
        if padding is not None:
            padding = self.sequence_parallel_share(padding)
        with set_to(current_pass, ForwardPass(pattern, padding, self.topology, routing)):
            hidden = self._run_model(input_ids, positions)
        if torch.is_grad_enabled():
            hidden = depend_on(hidden, self._outer_weights())
        if not self.post_process:
            return hidden.reshape(hidden.size(1), 1, -1).to(self.config.params_dtype).contiguous()
        if self.trained_head_rows is not None:
            self.trained_head_rows(self.head_weight)
        return hidden.reshape(len(positions), -1).to(self.head_weight.dtype)

    @property
    def layers(self) -> list[nn.Module]:
        return [self._layer(index) for index in self.layer_range]

    @property
    def logit_transform(self) -> LogitTransform:
        outline = self.architecture.outline
        return LogitTransform(
            outline.logit_scale, outline.logit_soft_cap, self._head.bias, self._head_adapter
        )

    def stored_buffers(self) -> dict[str, Tensor]:
        buffers = {}
        for name in self.architecture.buffer_shapes:
            if self._layer_of(name) in (None, *self.layer_range):
                buffers[name] = self.model.get_buffer(name)
        return buffers

    def weight_users(self) -> dict[nn.Module, list[nn.Parameter]]:
        """A module may use its child's weight without calling it, so whole layers wait at once."""
        users = {layer: list(layer.parameters()) for layer in self.layers}
        users[self] = []
        for weight in self._outer_weights():
            if self.shares[weight].name in self.architecture.outline.first_stage_weights:
                users[self].append(weight)
            else:
                users[self.layers[-1]].append(weight)
        for table in self.tables():
            if hasattr(table, "trained_rows"):
                users[table.trained_rows] = [table.trained_rows.weight]
            if hasattr(table, "adapter"):
                users[table.adapter] = list(table.adapter.parameters())
        return users

    def finish_gradients(self) -> None:
        """Each TP rank has computed a part of the gradient of the weights that all of them hold."""
        super().finish_gradients()
        if self.topology.tp.size() == 1:
            return
        small_gradients = []  # They share one collective, which takes a copy of them.
        for parameter, share in self.shares.items():
            if share.dim is None and parameter.requires_grad:
                gradient = vars(parameter)["main_grad"]
                if gradient.numel() <= SMALL_GRADIENT:
                    small_gradients.append(gradient)
                else:
                    dist.all_reduce(gradient, group=self.topology.tp)
        if small_gradients:
            total = _flatten_dense_tensors(small_gradients)
            dist.all_reduce(total, group=self.topology.tp)
            torch._foreach_copy_(small_gradients, _unflatten_dense_tensors(total, small_gradients))

    def tables(self) -> list[Any]:
        tables = []
        if self.pre_process:
            tables.append(self.model.get_input_embeddings())
        if self.post_process and not (self.pre_process and self.architecture.tied):
            tables.append(self._head)
        return tables

    def expert_stack(self, layer: int, name: str) -> tuple[nn.Module, Tensor]:
        return self.model.get_submodule(name.rpartition(".")[0]), self.model.get_parameter(name)

    @property
    def _head(self) -> Any:
        return self.model.get_output_embeddings()

    def _layer(self, index: int) -> nn.Module:
        return self.model.get_submodule(self.architecture.layer_sizes(index).name)

    def _layer_of(self, tensor_name: str) -> int | None:
        for index, layer in enumerate(self.architecture.layer_structures):
            if tensor_name.startswith(f"{layer.name}."):
                return index
        return None

    def _holds(self, name: str) -> bool:
        if (layer := self._layer_of(name)) is not None:
            return layer in self.layer_range
        if name in self.architecture.outline.first_stage_weights:
            return self.pre_process
        return self.post_process

    def _outer_weights(self) -> list[nn.Parameter]:
        weights = []
        for module in self._outer_modules:
            weights += module.parameters(recurse=False)
        return weights

    def _adapt_layers(self) -> None:
        recompute = self.config.recompute_granularity is not None
        for index, structure in enumerate(self.architecture.layer_structures):
            layer = self._layer(index)
            if index in self.layer_range:
                adapt_layer(layer, structure, self.model.config, self.topology, recompute)
            elif index < self.layer_range.start:
                replace_forward(layer, skipped_layer, self.architecture.outline.layer_outputs)
            else:
                replace_forward(layer, _leave)
        wrap_forward(self.layers[0], self._enter_layers)
        if self.post_process and self.topology.sequence_parallel:
            wrap_forward(self.layers[-1], self._leave_layers)

    def _adapt_outer_modules(self) -> None:
        for name in self.architecture.outline.token_tables:
            swap_in(ParallelEmbedding, self.model.get_submodule(name)).tp = self.topology.tp
        for module in self._outer_modules:
            fuse_operators(module)
        if self.architecture.rope_switch:
            rotate_by_sample_length(self.model, self.architecture.rope_switch)
        replace_forward(self._head, _leave)

    def _run_model(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        try:
            self.model(input_ids=input_ids[None], position_ids=positions[None], use_cache=False)
        except _StageOutput as output:
            return output.hidden
        raise AssertionError("The outline found that the model calls its LM head.")

    def _enter_layers(
        self, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.pre_process:
            assert self._received is not None
            hidden, self._received = self._received.view(1, -1, *hidden.shape[2:]), None
        elif self.topology.sequence_parallel:
            hidden = collectives.own_tokens(hidden, self.topology.tp)
        return forward(hidden, *args, **kwargs)

    def _leave_layers(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        gather = partial(collectives.gather_tokens, tp=self.topology.tp)
        return map_hidden(forward(*args, **kwargs), gather)


def _leave(hidden_states: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    raise _StageOutput(hidden_states)
