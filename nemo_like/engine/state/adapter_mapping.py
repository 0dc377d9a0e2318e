"""Gives either kind of stage what LoRA trains in its tables and its experts, and maps that.

The adapters of linear layers depend on how the stage fuses and splits them, so each kind of
stage has those in its own mapping.
"""

from collections.abc import Iterator
from typing import Any

from nemo_like.config.lora import LoraConfig
from nemo_like.engine.layers.adapters import TableAdapter
from nemo_like.engine.layers.experts import ExpertAdapter
from nemo_like.engine.layers.lm_head import unpadded_rows
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.layers.token_rows import TrainedTokenRows
from nemo_like.engine.state.weight_mapping import ParameterMapping, RowBand
from nemo_like.models.adapters import (
    adapted_stacks,
    factor_names,
    padded_rank,
    token_lr_factor,
    token_rows_name,
    trained_tokens,
)
from nemo_like.models.architecture import Shapes


def adapt_tables(stage: Stage, lora: LoraConfig, shapes: Shapes) -> list[ParameterMapping]:
    """`shapes` are those of the adapters."""
    mappings: list[ParameterMapping] = []
    for name, table in stage.named_tables().items():
        if token_rows_name(name) in shapes:
            mappings += _add_token_rows(stage, name, table, trained_tokens(lora))
        if factor_names(name)[0] in shapes:
            mappings += _add_table_adapter(stage, name, table, lora, shapes)
    return mappings


def _add_token_rows(
    stage: Stage, name: str, table: Any, tokens: list[int]
) -> Iterator[ParameterMapping]:
    table.trained_rows = TrainedTokenRows(table.weight, tokens, stage.topology.tp.rank())
    stage.mark_tied(table.trained_rows.weight)
    rows = table.trained_rows.local_rows
    for parameter in table.trained_rows.parameters():
        shape = tuple(parameter.shape)
        band = RowBand(token_rows_name(name), shape, rows.start, rows.stop - rows.start, rows.start)
        is_copy = getattr(parameter, "shared", False)
        yield ParameterMapping(parameter, [band], is_copy, token_lr_factor(stage.architecture))


def _add_table_adapter(
    stage: Stage, name: str, table: Any, lora: LoraConfig, shapes: Shapes
) -> Iterator[ParameterMapping]:
    adapter = table.adapter = TableAdapter(table.weight, lora.rank, lora.scale)
    stage.mark_tied(adapter.lora_A)
    stage.mark_tied(adapter.lora_B)
    is_copy = getattr(adapter.lora_A, "shared", False)
    tp_rank = stage.topology.tp.rank()
    name_a, name_b = factor_names(name)

    band = RowBand(name_a, shapes[name_a], 0, lora.rank, hf_row=0)
    yield ParameterMapping(adapter.lora_A, [band], is_copy or tp_rank > 0, 1.0)
    row_count = unpadded_rows(adapter.lora_B, shapes[name_b][0], tp_rank)
    band = RowBand(name_b, shapes[name_b], 0, row_count, hf_row=tp_rank * len(adapter.lora_B))
    yield ParameterMapping(adapter.lora_B, [band], is_copy, 1.0)


def adapt_experts(stage: Stage, lora: LoraConfig, shapes: Shapes) -> list[ParameterMapping]:
    """A rank holds the adapters of its own experts."""
    ep = stage.topology.ep
    count = stage.architecture.experts // ep.size()
    experts = range(ep.rank() * count, (ep.rank() + 1) * count)
    mappings = []
    for name, stack in adapted_stacks(stage.architecture, lora).items():
        if stack.layer not in stage.layer_range:
            continue
        module, weight = stage.expert_stack(stack.layer, name)
        adapter = ExpertAdapter(weight, count, stack, lora)
        module.add_module(f"{name.rpartition('.')[2]}_adapter", adapter)
        for parameter, factor in zip(adapter.parameters(), factor_names(name), strict=True):
            bands = _expert_bands(factor, shapes[factor], experts, lora)
            mappings.append(ParameterMapping(parameter, bands, is_copy=False, lr_factor=1.0))
    return mappings


def _expert_bands(
    name: str, shape: tuple[int, ...], experts: range, lora: LoraConfig
) -> list[RowBand]:
    rank = lora.rank
    if padded_rank(lora) == rank:
        return [RowBand(name, shape, 0, len(experts) * rank, experts.start * rank)]
    bands = []
    for position, expert in enumerate(experts):
        bands.append(RowBand(name, shape, position * padded_rank(lora), rank, expert * rank))
    return bands
