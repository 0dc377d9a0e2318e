"""Finding the files that a saved run's settings name, from whichever folder we are in now.

The settings hold paths as the user typed them, relative to where the run was started.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from nemo_like.training.run_settings import bundled_file


def locate_data(value: Any, work_dir: Path) -> Any:
    """A value of data.train, data.validation or data.template, as seen from here."""
    if isinstance(value, list):
        return [locate_data(entry, work_dir) for entry in value]
    if isinstance(value, dict):
        return value | {"path": locate_data(value["path"], work_dir)}
    if not isinstance(value, str):
        return value
    if bundled := bundled_file(value):
        return bundled
    return _locate(value, work_dir)


def locate_code(spec: str, work_dir: Path) -> str:
    """A `path/file.py:name`, as seen from here."""
    source, _, name = spec.rpartition(":")
    if not source:
        return spec
    return f"{bundled_file(source) or _locate(source, work_dir)}:{name}"


def locate_functions(value: Any, specs: Collection[str], work_dir: Path) -> Any:
    """The value of a setting, with any of `specs` that it holds as seen from here."""
    if isinstance(value, list):
        return [locate_functions(entry, specs, work_dir) for entry in value]
    if isinstance(value, str) and value in specs:
        return locate_code(value, work_dir)
    return value


def _locate(path: str, work_dir: Path) -> str:
    if not path or Path(path).is_absolute() or work_dir.absolute() == Path.cwd():
        return path
    if (work_dir / path).exists() or any(work_dir.glob(path)):
        return str(work_dir / path)
    return path  # It is a hub name, a module or a built-in, or has moved along with the run.
