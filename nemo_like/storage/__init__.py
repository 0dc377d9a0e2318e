"""The one way to put a file or folder where others will read it.

It appears whole or not at all, whenever the writer is killed and whoever else is writing.
The disk's failures are raised as `OSError`, for the caller to explain.
"""

from nemo_like.storage.locks import hold, locked
from nemo_like.storage.publish import build_once, remove_folder, replace_text, staged

__all__ = ["build_once", "hold", "locked", "remove_folder", "replace_text", "staged"]
