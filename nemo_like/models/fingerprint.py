"""Telling models apart by their content, wherever they lie and however they are sharded.

Checkpoints store a fingerprint, so neither recipe here can change.
"""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nemo_like.models.families import Architecture
from nemo_like.models.weight_files import WeightFiles
from nemo_like.storage import replace_text

PREFIX = "whole:"  # The fingerprints in checkpoints of format 1 have none.
SETTLED_S = 2.0  # A newer file could be written again without its times changing.
_BLOCK_BYTES = 2**22
_ROPE_NUMBERS = (
    *("rope_theta", "factor", "original_max_position_embeddings", "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow"),
)


def whole_fingerprint(
    model: Architecture, rope: dict[str, Any], files: WeightFiles, cache_dir: Path | None
) -> str:
    """Covers the settings and every byte of every tensor."""
    digests: dict[str, str] = {}
    for path in files.paths:
        digests |= _tensor_digests(path) if cache_dir is None else _remembered(path, cache_dir)
    yarn = [float(rope.get(key) or 0) for key in ("mscale", "mscale_all_dim")]
    parts = [_settings(model, rope), model.heads, yarn, bool(rope.get("truncate", True))]
    for name, shape in sorted(model.tensor_shapes().items()):
        parts.append([name, shape, digests[files.stored_name(name)]])
    return PREFIX + hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def first_rows_fingerprint(model: Architecture, rope: dict[str, Any], files: WeightFiles) -> str:
    """What checkpoints of format 1 hold."""
    digest = hashlib.sha256(_settings(model, rope).encode())
    for name, shape in sorted(model.tensor_shapes().items()):
        digest.update(f"{name} {shape}".encode())
        digest.update(files.read(name, (slice(0, 4),)).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _settings(model: Architecture, rope: dict[str, Any]) -> str:
    numbers = [rope.get(key) or 0 for key in _ROPE_NUMBERS]
    numbers += [model.norm_eps, model.experts_per_token, model.normalises_routing]
    return f"{rope['rope_type']} {list(map(float, numbers))}"


def _remembered(path: Path, cache_dir: Path) -> dict[str, str]:
    """A file is read again only if it has been written to. A copy keeps mtime, but not ctime."""
    stat = path.stat()
    identity = [str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    memo = cache_dir / "weight-digests" / f"{key}.json"
    with suppress(OSError, ValueError):
        return json.loads(memo.read_text())
    is_settled = time.time() - stat.st_ctime > SETTLED_S
    digests = _tensor_digests(path)
    if is_settled:
        with suppress(OSError):  # Without the memo, the next job only takes longer to start.
            memo.parent.mkdir(parents=True, exist_ok=True)
            replace_text(memo, json.dumps(digests))
    return digests


def _tensor_digests(path: Path) -> dict[str, str]:
    """Of a safetensors file: the header's length, a JSON header, and then the tensors' bytes.

    hashlib works in all threads at once. They have ended before any rank is forked.
    """
    with path.open("rb") as file, ThreadPoolExecutor() as pool:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        digests = pool.map(partial(_digest, file.fileno(), file.tell()), header.values())
        return dict(zip(header, digests, strict=True))


def _digest(descriptor: int, data_start: int, entry: dict[str, Any]) -> str:
    digest = hashlib.sha256(entry["dtype"].encode())
    start, stop = entry["data_offsets"]
    for at in range(start, stop, _BLOCK_BYTES):
        digest.update(os.pread(descriptor, min(_BLOCK_BYTES, stop - at), data_start + at))
    return digest.hexdigest()
