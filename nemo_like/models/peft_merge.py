"""Merging an adapter into its base with PEFT, which alone knows every kind of adapter.

The merge is in fp32, because bf16 would round a small update away. It is kept only if the merged
model gives the logits of PEFT's unmerged one. This is the one module that needs PEFT installed.
"""

import copy
import statistics
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import peft
import psutil
import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from nemo_like.errors import UserError
from nemo_like.models.adapter_folder import AdapterFolder
from nemo_like.models.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MERGE_REPORT,
    edit_config,
    read_json,
    write_json,
)
from nemo_like.models.headers import read_headers
from nemo_like.models.skeleton import build_skeleton, one_thread, quiet_transformers, text_config
from nemo_like.models.stored_names import text_prefixes, whole_model

if TYPE_CHECKING:
    from nemo_like.models.source import ModelSource

_PREFIX = "base_model.model."  # Of every name in an adapter's file.
_PROBE_TOKENS = 8
_TOLERANCE = 1e-3  # Of the logits' norm. Rounding in fp32 gives about a thousandth of this.


def write_merged(adapter: AdapterFolder, base: "ModelSource", vocab: int, folder: Path) -> None:
    """Add the weights to a folder that has the merged model's other files."""
    skeleton, spare_names = _adapted_model(adapter, base)
    _require_memory(adapter, skeleton)
    with one_thread(), quiet_transformers(), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # What PEFT warns of is checked here.
        try:
            _require_known_settings(adapter)
            adapted = _load(adapter, base, skeleton, vocab)
            _require_all_tensors(adapter, adapted, spare_names)
            model, lost_in_bf16 = _merge(adapter, adapted)
        except UserError:
            raise
        except Exception as error:  # PEFT and transformers have no common error class.
            raise adapter.refusal(
                f"PEFT cannot merge it into {base.name}: {' '.join(str(error).split())[:600]} "
                f"Check that base_model_name_or_path in {ADAPTER_CONFIG} is what it was trained on."
            ) from None
        _save(model, base, folder)
    write_json(folder / MERGE_REPORT, {"lost_in_bf16": lost_in_bf16})


def _adapted_model(adapter: AdapterFolder, base: "ModelSource") -> tuple[PreTrainedModel, set[str]]:
    """On the meta device: the model that the adapter names its tensors for, with or without towers.

    Our own adapters hold each tensor under the names of both. The spare names are returned too.
    """
    text_model = build_skeleton(base.hf_config)
    whole = whole_model(base.hf_config, text_model)
    if whole is None:
        return text_model, set()
    if MODEL_FOR_CAUSAL_LM_MAPPING.get(type(base.hf_config), None) is not type(text_model):
        return whole, set()
    text_prefix, whole_prefix = (_PREFIX + prefix for prefix in text_prefixes(whole, text_model))
    names = read_headers([adapter.folder / ADAPTER_WEIGHTS])
    twins = {name.replace(whole_prefix, text_prefix) for name in names if whole_prefix in name}
    return (whole, twins) if twins else (text_model, set())


def _require_memory(adapter: AdapterFolder, skeleton: PreTrainedModel) -> None:
    needed_gb = skeleton.num_parameters() * torch.float32.itemsize / 2**30
    free_gb = psutil.virtual_memory().available / 2**30
    if needed_gb > free_gb:
        raise adapter.refusal(
            f"merging it takes {needed_gb:.0f} GB of host memory, where {free_gb:.0f} GB are free. "
            "Run task=prepare with the same cache_dir on a host that has more."
        )


def _load(
    adapter: AdapterFolder, base: "ModelSource", skeleton: PreTrainedModel, vocab: int
) -> PeftModel:
    """As AutoPeftModelForCausalLM loads it, but in fp32, and from the folder that we checked."""
    config = copy.deepcopy(skeleton.config)
    for part in (base.hf_config, text_config(base.hf_config)):
        if settings := getattr(part, "quantization_config", None):
            config.quantization_config = settings | {"dequantize": True}
    model = type(skeleton).from_pretrained(
        base.folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # For new rows that the adapter does not hold.
        if vocab != base.architecture.vocab:
            model.resize_token_embeddings(vocab)
        adapted = PeftModel.from_pretrained(model, adapter.folder, torch_device="cpu")
    return adapted.eval()


def _require_known_settings(adapter: AdapterFolder) -> None:
    """PEFT would ignore those that a later version of it has written."""
    known = vars(PeftConfig.from_pretrained(str(adapter.folder)))
    for key, value in adapter.settings.items():
        if value and key not in known:
            raise adapter.refusal(
                f"has {key}={value}, which PEFT {peft.__version__} does not know. Upgrade PEFT, or "
                f"remove the setting from {ADAPTER_CONFIG} if it does not change the model."
            )


def _require_all_tensors(adapter: AdapterFolder, adapted: PeftModel, spare: set[str]) -> None:
    """PEFT would go on with a part of the adapter. Only loading it again gives the list."""
    report = adapted.load_adapter(adapter.folder, "default", torch_device="cpu")
    # PEFT saves a resized table a second time, with all that its wrapper holds, and reads neither.
    wrappers: tuple[str, ...] = ()
    for name, module in adapted.named_modules():
        if isinstance(module, AuxiliaryTrainingWrapper):
            wrappers += (f"{name}.",)
    problems = [f"it lacks {_as_saved(name)}" for name in report.missing_keys]
    for name in map(_as_saved, report.unexpected_keys):
        if name not in spare and not name.startswith(wrappers):
            problems.append(f"{name} has no place in its base")
    if problems:
        raise adapter.refusal(
            f"{problems[0]} (one of {len(problems)} tensors that do not fit). Check the base and "
            f"the target modules in {ADAPTER_CONFIG}."
        )


def _as_saved(name: str) -> str:
    return name.replace(".default", "")


def _merge(adapter: AdapterFolder, adapted: PeftModel) -> tuple[PreTrainedModel, float]:
    """The model, and the median share of a tensor's update that rounding it to bf16 gets wrong."""
    model: Any = adapted.get_base_model()
    ids = torch.arange(_PROBE_TOKENS)[None]
    expected = model(input_ids=ids, use_cache=False).logits
    _untie(model)
    losses = []
    for layer in list(model.modules()):
        if isinstance(layer, BaseTunerLayer):
            losses += _merge_layer(layer)
    model = adapted.merge_and_unload()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight

    gap = (model(input_ids=ids, use_cache=False).logits - expected).norm() / expected.norm()
    if not gap <= _TOLERANCE:
        raise adapter.refusal(
            f"merging it changes the logits by {gap:.1%}, so the run would start from another "
            "model. Check that its weights are finite, or use another kind of adapter."
        )
    return model, statistics.median(losses or [0.0])


def _untie(model: PreTrainedModel) -> None:
    """Merging the head's adapter into a tied weight would change the embedding too."""
    embedding = model.get_input_embeddings()
    shared = {weight.data_ptr() for weight in embedding.parameters()}
    of_embedding = set(embedding.modules())
    for module in model.get_output_embeddings().modules():
        is_own_linear = isinstance(module, nn.Linear) and module not in of_embedding
        if is_own_linear and module.weight.data_ptr() in shared:
            module.weight = nn.Parameter(module.weight.clone())


def _merge_layer(layer: Any) -> list[float]:
    weights = dict(layer.get_base_layer().named_parameters())
    before = {name: weight.clone() for name, weight in weights.items()}
    layer.merge()
    losses = []
    for name, weight in layer.get_base_layer().named_parameters():
        update = weight - before.get(name, weight)
        if update.any():
            rounded_update = _rounded(weight) - _rounded(before[name])
            losses.append(float((rounded_update - update).norm() / update.norm()))
    return losses


def _rounded(weight: Tensor) -> Tensor:
    return weight.bfloat16().float()


def _save(model: PreTrainedModel, base: "ModelSource", folder: Path) -> None:
    """The base's own config.json is kept where it describes this model, for older readers."""
    kept = {path: path.read_bytes() for path in folder.glob("*.json")}
    if type(model.config) is not type(base.hf_config):  # It was loaded without its towers.
        del kept[folder / CONFIG]
    vars(model)["should_save_on_this_rank"] = lambda *_: True  # By itself, only rank 0 would.
    vars(model)["can_generate"] = lambda: False  # It would refuse some generation_config.json.
    model.save_pretrained(folder, max_shard_size="5GB")
    for path, content in kept.items():
        path.write_bytes(content)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    edit_config(folder, tie_word_embeddings=tied)
    for key in read_json(folder / CONFIG).keys() & {"dtype", "torch_dtype"}:
        edit_config(folder, **{key: "float32"})
