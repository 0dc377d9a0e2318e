"""The one way to put a file or folder where others will read it.

It appears whole or not at all, whenever the writer is killed and whoever else is writing.
The disk's failures are raised as `OSError`, for the caller to explain.

publish.py writes files and folders that are all ours, and shared_folder.py writes into a folder
that holds others' files too. Both rest on locks.py. file_memo.py remembers the hashes of files.
"""

from nemo_like.storage.locks import hold, locked
from nemo_like.storage.publish import build_once, remove_folder, replace_bytes, replace_text, staged

__all__ = [
    "build_once",
    "hold",
    "locked",
    "remove_folder",
    "replace_bytes",
    "replace_text",
    "staged",
]
