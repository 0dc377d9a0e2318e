"""Post-training of Hugging Face language models on megatron-core.

The names here are the whole public Python API; docs/python.md describes them. Every helper process
imports this file, so it must need only the standard library.
"""

from nemo_like import rewards
from nemo_like.api import RunResult, run
from nemo_like.errors import RunError, UserError

__all__ = ["RunError", "RunResult", "UserError", "rewards", "run"]
