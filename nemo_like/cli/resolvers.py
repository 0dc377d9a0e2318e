"""The `${name:...}` interpolations that the files of conf/ use. Users' recipes may use them too."""

import os

from omegaconf import OmegaConf

from nemo_like.cli.folders import default_sweep_dir
from nemo_like.cli.yaml_files import PACKAGE
from nemo_like.runtime.world import find_world


def register() -> None:
    OmegaConf.register_new_resolver("bundled", bundled_file, replace=True)
    OmegaConf.register_new_resolver("either", _either, replace=True)
    OmegaConf.register_new_resolver("at_most", _at_most, replace=True)
    OmegaConf.register_new_resolver("expanduser", os.path.expanduser, replace=True)
    OmegaConf.register_new_resolver("ranks_that_fit", _ranks_that_fit, replace=True)
    # Hydra hands its cache to the jobs. Without it, each job that submitit gives to SLURM would
    # name the sweep's folder after its own job id.
    OmegaConf.register_new_resolver(
        "new_sweep_dir", default_sweep_dir, replace=True, use_cache=True
    )


def bundled_file(name: str) -> str:
    return str(PACKAGE / "data" / "bundled" / name)


def _either(first: object, second: object) -> object:
    return first or second


def _at_most(value: int, limit: int) -> int:
    """It is at least 1, so that a bad limit is reported under its own key."""
    return max(1, min(value, limit))


def _ranks_that_fit(wanted: int, device: str) -> int:
    """`wanted`, or the number of GPUs if a plain start finds some, but fewer than that."""
    if device == "cpu" or find_world():
        return wanted
    import torch  # Here, so that --help and other configs do not wait for it.

    return min(wanted, torch.cuda.device_count() or wanted)
