"""The process that copies one split of a hub data set, while its parent holds the copy's lock.

`datasets` and `huggingface_hub` decide the login, offline mode and what is already in their caches.
"""

import json
import os
import sys
from http import HTTPStatus
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, http_backoff

from nemo_like.data.readers.splits import first_split
from nemo_like.lifeline import exit_with_parent
from nemo_like.storage import replace_text, staged
from nemo_like.storage.publish import scratch_folder

_ATTEMPTS = 4


def copy_split(
    folder: Path,
    name: str,
    subset: str | None,
    revision: str | None,
    commit: str | None,
    wanted: list[str],
    has_own_cache: bool,
) -> None:
    """`commit` is that of the splits that were copied earlier, which a later one must match."""
    with scratch_folder(folder / ".scratch") as scratch:
        # A user who sets cache_dir may have no home folder to write to.
        elsewhere = has_own_cache and not os.access(datasets.config.HF_DATASETS_CACHE, os.W_OK)
        builder = datasets.load_dataset_builder(
            name, subset, revision=commit or revision, cache_dir=str(scratch) if elsewhere else None
        )
        if revision and builder.name == "cache" and not builder.hash.startswith(commit or revision):
            # Without the hub, `datasets` takes whichever revision it prepared last.
            raise ConnectionError(f"the hub is out of reach, and revision {revision} is not cached")
        is_prepared = Path(builder.cache_dir, "dataset_info.json").exists()
        splits = list(map(str, builder.info.splits if is_prepared else builder.config.data_files))
        commit = commit or (builder.base_path or "").partition("@")[2].rstrip("/") or None
        if (split := first_split(wanted, splits)) is not None:
            if not is_prepared:
                _prepare_only(split, builder, scratch)
            with staged(folder / split) as staging_dir:
                builder.as_dataset(split).save_to_disk(staging_dir)
        replace_text(folder / "dataset_dict.json", json.dumps({"splits": splits, "commit": commit}))


def _prepare_only(split: str, builder: Any, scratch: Path) -> None:
    """Outside the user's cache, where `datasets` would take the one split for the whole set."""
    files = builder.config.data_files
    for other in [name for name in files if name != split]:
        del files[other]
    builder.info.size_in_bytes = None  # The card's sizes and counts are those of all splits.
    builder.download_and_prepare(
        str(scratch / "prepared"),
        datasets.DownloadConfig(cache_dir=scratch, use_etag=False),
        verification_mode="no_checks",
    )


def _copy_with_patience(folder: str, *arguments: Any) -> None:
    """The libraries retry a 429 for files and listings, but not when they look up a repository."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return copy_split(Path(folder), *arguments)
        except HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            url = str(error.response.url)
            if not url.startswith(f"{datasets.config.HF_ENDPOINT}/api/"):
                raise
            http_backoff("GET", url, headers=build_hf_headers())  # Returns once the limit lifts.
    return copy_split(Path(folder), *arguments)


def main() -> None:
    exit_with_parent(sys.stdin.fileno())
    datasets.config.USE_PARQUET_EXPORT = False  # That would ask a host other than HF_ENDPOINT.
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        _copy_with_patience(*json.loads(sys.argv[1]))
    except Exception as error:  # Network failures come from several HTTP libraries.
        print(" ".join(f"{error} {error.__cause__ or ''}".split("Example of usage")[0].split()))
        sys.exit(1)


if __name__ == "__main__":
    main()
