"""Hub data sets: downloaded once into the cache, and from then on read like a local folder.

`datasets` runs in a process of its own. It takes its cache folder from the environment as it is
imported, and leaves threads behind that a fork would break.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from nemo_like.config.data import Source
from nemo_like.data.cache import build_once, digest
from nemo_like.errors import UserError


def download(key: str, source: Source, cache_dir: Path) -> Path:
    request = [source.path, source.subset, source.revision]
    folder = cache_dir / "hub-data" / f"{source.path.replace('/', '--')}-{digest(request)[:8]}"

    def build(draft: Path) -> None:
        command = [sys.executable, "-P", "-m", __name__, json.dumps([str(draft), *request])]
        with tempfile.TemporaryDirectory(dir=draft) as scratch:
            caches = dict.fromkeys(("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"), scratch)
            env = os.environ | caches | {"PYTHONPATH": os.pathsep.join(sys.path)}
            with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as process:
                status = process.wait()
        if status:
            failure = draft / "failure"
            reason = failure.read_text("utf-8") if failure.exists() else f"status {status}"
            raise UserError(
                f"{key}={source.path} is not a local path, and could not be loaded from the hub "
                f"({reason}). A subset is given as '{key}={{path:{source.path},subset:NAME}}'. "
                "For a private set run `hf auth login`. For a node without a network, first run "
                "task=prepare on one that has it."
            )

    build_once(folder, build)
    return folder


def _end_with_parent() -> None:
    os.read(0, 1)  # Returns when the parent closes the pipe, or dies.
    os._exit(1)


def _save(folder: str, name: str, subset: str | None, revision: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # That would ask a host other than HF_ENDPOINT.
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        datasets.load_dataset(name, subset, revision=revision).save_to_disk(folder)
    except Exception as error:  # Network failures come from several HTTP libraries.
        reason = " ".join(f"{error} {error.__cause__ or ''}".split("Example of usage")[0].split())
        Path(folder, "failure").write_text(reason, "utf-8")
        sys.exit(1)


if __name__ == "__main__":
    _save(*json.loads(sys.argv[1]))
