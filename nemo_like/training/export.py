"""Turning a checkpoint into a Hugging Face model folder.

Training ends with this too, so there is one way to write a model, and it works in any layout and
without a GPU. This file chooses what to read; models/export.py writes the files, and
export_folder.py decides whether a folder may take them.
"""

import fnmatch
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from nemo_like.collectives import from_all_ranks, own_rank, rank_count, wait_for_all
from nemo_like.config import Config
from nemo_like.config.fields import settings
from nemo_like.config.lora import LoraConfig
from nemo_like.config.outputs import ExportConfig
from nemo_like.data.chat.template_defaults import with_defaults
from nemo_like.engine.state.checkpoint import SavedWeights
from nemo_like.errors import RunError, UserError
from nemo_like.models.adapters import adapter_shapes
from nemo_like.models.description import UNTRAINED, read_untrained_digest, upgrade_description
from nemo_like.models.export import (
    EXPORTED_ADAPTER_CONFIG,
    EXPORTED_BASE,
    ExportedTensors,
    declare_dtype,
    write_adapter,
    write_base,
    write_weights,
)
from nemo_like.models.files import CHAT_TEMPLATE, CONFIG, copy_files
from nemo_like.models.headers import Region
from nemo_like.models.merging import Merger
from nemo_like.models.peft_export import peft_adapter
from nemo_like.models.source import ModelSource
from nemo_like.models.stored_layout import ReadTrained, StoredLayout
from nemo_like.models.tensor_list import TENSORS
from nemo_like.models.weight_files import WeightFiles
from nemo_like.runtime.checkpoints import Checkpoints, find_damage, identity, read_manifest
from nemo_like.runtime.durable import publishing
from nemo_like.runtime.run_state import RunState, read_state
from nemo_like.storage.shared_folder import is_edited, read_record, recorded_files, updating
from nemo_like.training.export_folder import check_contents, check_writable
from nemo_like.training.inputs import load_source
from nemo_like.training.model_card import write_model_card

DESCRIPTION = "model"  # A checkpoint's folder of config and tokenizer files.


def choose_checkpoint(config: Config) -> Path:
    """The checkpoint that `checkpoint.load` names, checked for damage."""
    choice = config.checkpoint.load or "latest"
    if choice in ("latest", "best") or choice.isdigit():
        if config.run_dir is None:
            raise UserError(f"task={config.task} needs the run_dir that holds the checkpoint.")
        checkpoints = Checkpoints(Path(config.run_dir).expanduser())
        if not checkpoints.steps():
            raise UserError(f"run_dir={config.run_dir} has no checkpoint.")
        if choice == "latest":
            return _newest(checkpoints)
        if choice == "best":
            choice = str(_best_step(checkpoints))
        folder = _kept_folder(checkpoints, int(choice))
    else:
        folder = Path(choice).expanduser()
    if damage := find_damage(folder):
        raise UserError(f"checkpoint.load={choice} is not a whole checkpoint: {damage}.")
    return folder


def _newest(checkpoints: Checkpoints) -> Path:
    newest = checkpoints.newest()
    assert newest is not None
    return newest


def _best_step(checkpoints: Checkpoints) -> int:
    best = read_state(_newest(checkpoints)).best
    if not best:
        raise UserError("checkpoint.load=best needs a run trained with checkpoint.best.")
    return int(best["step"])


def _kept_folder(checkpoints: Checkpoints, step: int) -> Path:
    if step not in checkpoints.steps():
        steps = ", ".join(map(str, checkpoints.steps()))
        raise UserError(f"checkpoint.load: step {step} is not kept. Use one of: {steps}.")
    return checkpoints.folder(step)


def exported_step(folder: Path) -> int | None:
    """None if the folder holds no export, or one that was not finished or has lost a file."""
    record = read_record(folder)
    step = record.get("step")
    if isinstance(step, int) and recorded_files(folder) == set(record["files"]):
        return step
    return None


def has_weights_of(checkpoint: Path, folder: Path) -> bool:
    """Whether the folder holds all of this checkpoint's model, in any dtype."""
    record = read_record(folder)
    if record.get("checkpoint") != identity(checkpoint) or exported_step(folder) is None:
        return False
    return not any(is_edited(folder, name, record) for name in _shard_names(folder))


def is_export_of(checkpoint: Path, folder: Path, config: ExportConfig) -> bool:
    """Like `has_weights_of`, in the dtype that is asked for."""
    if not has_weights_of(checkpoint, folder):
        return False
    shards = [folder / name for name in _shard_names(folder)]
    return _exported_tensors(checkpoint, config).are_in(shards)


def _shard_names(folder: Path) -> list[str]:
    return fnmatch.filter(read_record(folder)["files"], "model*.safetensors")


def export(checkpoint: Path, folder: Path, config: Config, *, again: bool = False) -> None:
    """Write the checkpoint's model to `folder`. All ranks call this.

    If the folder already holds this same export, it is written only when `again` is set.
    """
    try:
        _export(checkpoint, folder, config, again)
    except Exception:
        if checkpoint.exists():
            raise
        raise RunError(
            f"{checkpoint} was pruned while it was being exported, so {folder} is as it was. "
            "Run again, or raise checkpoint.keep in the run."
        ) from None


def _export(checkpoint: Path, folder: Path, config: Config, again: bool) -> None:
    state = read_state(checkpoint)
    check_writable(folder)
    details = {"step": state.step, "checkpoint": identity(checkpoint)}
    check = partial(check_contents, folder, state.run_id, checkpoint)
    staging = updating(folder, state.run_id, details, (CONFIG, EXPORTED_ADAPTER_CONFIG), check)
    with publishing(folder, staging) as staging_dir:
        # Asked under the lock, as another process may just have made this same export.
        is_current = (
            own_rank() == 0 and not again and is_export_of(checkpoint, folder, config.export)
        )
        if not from_all_ranks(is_current)[0]:
            _write(staging_dir, folder, checkpoint, state, config)
    if own_rank() == 0:
        write_model_card(folder, state)


def _write(folder: Path, final: Path, checkpoint: Path, state: RunState, config: Config) -> None:
    """The ranks share the shards out, and each holds one at a time. `folder` becomes `final`."""
    tensors = _exported_tensors(checkpoint, config.export)
    if own_rank() == 0:
        _copy_description(checkpoint, folder)
        declare_dtype(folder, tensors)

    saved = SavedWeights(checkpoint)
    read_trained: ReadTrained = saved.read
    files = None
    if base := needed_source(checkpoint, config):
        files = base.weights()
        if state.settings["lora.rank"]:
            if base.merged:  # It is only in the cache, so the adapters get a copy as their base.
                base = replace(base, local_path=str(final.absolute() / EXPORTED_BASE), commit=None)
            read_trained = _export_adapters(folder, saved, base, saved_lora(state))
    layout = StoredLayout(checkpoint / DESCRIPTION, tensors.listed, read_trained, files)

    wait_for_all()  # Or the adapter's copy of the description would take in other ranks' shards.
    if base and base.merged and state.settings["lora.rank"]:
        write_base(folder, base.folder, own_rank(), rank_count())
    write_weights(folder, tensors, layout.read, config.export.shard_gb, own_rank(), rank_count())
    # Pruning renames a checkpoint before it deletes any of it. If it is still here, all was read.
    checkpoint.stat()


def _export_adapters(
    folder: Path, saved: SavedWeights, base: ModelSource, lora: LoraConfig
) -> ReadTrained:
    """Write adapter/. Returns a reader of the base model's weights with the adapters merged in."""
    adapters = saved.read_whole(adapter_shapes(base.architecture, lora))
    if own_rank() == 0:
        write_adapter(folder, *peft_adapter(base, lora, adapters))
    return partial(_read_merged, base.weights(), adapters, Merger(base.architecture, lora))


def _read_merged(
    files: WeightFiles, adapters: dict[str, Tensor], merger: Merger, regions: dict[str, Region]
) -> dict[str, Tensor]:
    merged = {}
    for name, region in regions.items():
        merged[name] = merger.merge(name, files.read(name, region), adapters, region)
    return merged


def _exported_tensors(checkpoint: Path, config: ExportConfig) -> ExportedTensors:
    saved = read_state(checkpoint).settings
    # With LoRA the run kept the adapters apart, and never rounded their sum with the weights.
    validated_in_bf16 = saved["precision"] == "bf16" and not saved["lora.rank"]
    return ExportedTensors.choose(checkpoint / DESCRIPTION, config.dtype, validated_in_bf16)


def _copy_description(checkpoint: Path, folder: Path) -> None:
    """Copy only the manifest's files, which are known to be whole and to lie in the checkpoint."""
    manifest = read_manifest(checkpoint)
    assert manifest is not None
    names = []
    for name in manifest.checksums:
        if name.startswith(f"{DESCRIPTION}/") and Path(name).name not in (TENSORS, UNTRAINED):
            names.append(str(Path(name).relative_to(DESCRIPTION)))
    copy_files(checkpoint / DESCRIPTION, names, folder)
    if manifest.format == 1:
        upgrade_description(folder)
        _add_template_defaults(folder / CHAT_TEMPLATE, read_state(checkpoint))


def _add_template_defaults(path: Path, state: RunState) -> None:
    """Format 1 saved the template without the system prompt and arguments that the run gave it."""
    if not path.exists():
        return
    system = None
    if prompt := state.settings.get("data.system_prompt"):
        system = {"role": "system", "content": prompt}
    arguments = state.settings.get("data.template_args") or {}
    path.write_text(with_defaults(path.read_text("utf-8"), system, arguments), "utf-8")


def saved_lora(state: RunState) -> LoraConfig:
    """The LoRA settings that the checkpoint was trained with."""
    return LoraConfig(**{key: state.settings[f"lora.{key}"] for key, *_ in settings(LoraConfig())})


def needed_source(checkpoint: Path, config: Config) -> ModelSource | None:
    """The model that has what the checkpoint lacks, if it lacks anything. All ranks call this."""
    state = read_state(checkpoint)
    if state.settings["lora.rank"]:
        return base_model(state, config)
    untrained = _exported_tensors(checkpoint, config.export).untrained
    if not untrained:
        return None
    digest = read_untrained_digest(checkpoint / DESCRIPTION)

    def has_untrained_tensors(source: ModelSource) -> bool:
        if digest is None:
            return source.matches(state.model_fingerprint)
        return source.untrained_digest == digest

    need = f"The export copies the untrained tensors, such as {untrained[0]}, from"
    return _find_source(state, config, has_untrained_tensors, need)


def base_model(
    state: RunState, config: Config, need: str = "These adapters were trained on"
) -> ModelSource:
    """The model that a run started from. `need` begins the refusal. All ranks call this."""
    return _find_source(state, config, lambda source: source.matches(state.model_fingerprint), need)


def _find_source(
    state: RunState, config: Config, is_suitable: Callable[[ModelSource], bool], need: str
) -> ModelSource:
    """It is looked for where the run found it, and then at `model.name`."""
    model = replace(config.model, implementation=state.settings.get("model.implementation", "auto"))
    model = replace(model, add_tokens=state.settings.get("model.add_tokens", []))
    places = [(state.model_locator, state.model_commit), (model.name, model.revision)]
    for name, revision in places:
        source = None
        with suppress(UserError):
            candidate = replace(model, name=name, revision=revision)
            source = load_source(candidate, config.cache_dir, weights=True)
        # Only one rank reads the whole model.
        fits = source is not None and (own_rank() > 0 or is_suitable(source))
        if all(from_all_ranks(fits)) and source is not None:
            return source
    cure = "Give that model's new place as model.name"
    if config.task == "eval":  # By itself, model.name asks for the score of that model.
        cure += f", together with checkpoint.load={config.checkpoint.load or state.step}"
    raise UserError(f"{need} {state.model_locator}, which is gone or has changed. {cure}.")
