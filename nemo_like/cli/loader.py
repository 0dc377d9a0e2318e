"""Hydra's composition, with the user's files first and a record of who set what.

Hydra has no public hook for either, so this subclasses its loader. Its version is pinned.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import hydra._internal.hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ConfigDefault, GroupDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from nemo_like.cli.escapes import PROMPT_KEYS, unescape
from nemo_like.cli.yaml_files import BUILT_IN, CONF, YamlFolder
from nemo_like.config import Config, GrpoConfig
from nemo_like.config.fields import settings
from nemo_like.errors import UserError

KEYS = [key for key, *_ in settings(Config(algorithm=GrpoConfig()))]


@dataclass
class Origins:
    """Where a composed config's values came from."""

    given: set[str] = field(default_factory=set)  # The keys that the user set.
    model_is_preset: bool = True
    replacing: list[Path] = field(default_factory=list)  # Users' files with a built-in's name.
    swept: dict[str, str] = field(default_factory=dict)  # In a sweep, what this job's choices are.


def origins_of(composed: DictConfig) -> Origins:
    """They are kept in the config's metadata, which is copied with it but never printed."""
    return vars(composed._metadata).setdefault("origins", Origins())


def install() -> None:
    vars(hydra._internal.hydra)["ConfigLoaderImpl"] = Loader


class Loader(ConfigLoaderImpl):
    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        try:
            composed = super().load_configuration(
                config_name, overrides, run_mode, from_shell, validate_sweep_overrides
            )
        except ValueError as error:  # Hydra's class for a malformed choice or defaults list.
            raise UserError(str(error)) from None
        if run_mode == RunMode.RUN:
            self._trace(origins_of(composed), config_name, overrides)
        return composed

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        composed = super().load_sweep_config(master_config, sweep_overrides)
        parse = OverridesParser.create().parse_overrides
        in_file = master_config.hydra.sweeper.get("params") or {}
        axes = [f"{key}={values}" for key, values in in_file.items()]
        axes += cast(list[str], OmegaConf.to_container(master_config.hydra.overrides.task))
        swept = {axis.key_or_group for axis in parse(axes) if axis.is_sweep_override()}
        for override in parse(sweep_overrides):
            if override.key_or_group in swept:
                origins_of(composed).swept[override.key_or_group] = str(override.value())
        return composed

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        _put_built_ins_last(self.repository.get_sources())
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        _put_built_ins_last(repo.get_sources())  # hydra.searchpath may have added folders.
        if config_name:
            _build_on_built_in_config(config_name, repo)
        for override in parsed:
            if not override.is_sweep_override():
                override._value = _unescaped(override.value(), override.key_or_group)
        return parsed, repo

    def _trace(self, origins: Origins, config_name: str | None, overrides: list[str]) -> None:
        parsed, repo = self._parse_overrides_and_create_caching_repo(config_name, overrides)
        plan = create_defaults_list(
            repo, config_name, parsed, prepend_hydra=True, skip_missing=False
        )
        for default in plan.defaults:
            name = str(default.config_path)
            folder = _folder_with(name, repo)
            if folder is None:
                continue
            group = name.rpartition("/")[0]
            has_built_in = (CONF / f"{name.removesuffix(BUILT_IN)}.yaml").is_file()
            if has_built_in and not folder.is_built_in:
                origins.replacing.append(folder.file(name))
            parent = _folder_with(default.parent or name, repo)
            chosen = group in plan.overrides.override_choices
            if folder.is_built_in and parent and parent.is_built_in and not chosen:
                continue  # One of conf/config.yaml's own defaults.
            values = OmegaConf.to_container(self._load_single_config(default, repo).config)
            keys = set(_keys_in(values, ""))
            if group == "algorithm":
                keys = {"algorithm.name"} | (set() if folder.is_built_in else keys)
            if "model.name" in keys:
                origins.model_is_preset = group == "model" and has_built_in
            origins.given |= keys
        for override in plan.config_overrides:
            keys = set(_keys_in(override.value(), override.key_or_group))
            if override.is_delete():
                origins.given -= keys
                continue
            origins.given |= keys
            if "model.name" in keys:
                origins.model_is_preset = False


def _put_built_ins_last(sources: list[ConfigSource]) -> None:
    """The first source that has a file wins. Hydra wants the schemas at the very end."""
    *others, schemas = sources
    ordered: list[ConfigSource] = []
    for source in others:
        if source.scheme() != "file":
            ordered.append(source)
        elif not (folder := YamlFolder(source.provider, source.full_path())).is_built_in:
            ordered.append(folder)
    sources[:] = [*ordered, YamlFolder("main", f"file://{CONF}"), schemas]


def _folder_with(name: str, repo: CachingConfigRepository) -> YamlFolder | None:
    for source in repo.get_sources():
        if source.is_config(name):
            return source if isinstance(source, YamlFolder) else None
    return None


def _build_on_built_in_config(config_name: str, repo: CachingConfigRepository) -> None:
    """A user's main file that names no base gets conf/config.yaml, for its schema and groups."""
    main = repo.load_config(config_name)
    if main is None:
        return
    defaults = main.defaults_list or []
    if any(isinstance(item, ConfigDefault) and not item.is_self() for item in defaults):
        return
    groups = [item for item in defaults if isinstance(item, GroupDefault)]
    for item in groups:
        item.override = item.override or (CONF / str(item.group).lstrip("/")).is_dir()
    added = [item for item in groups if not item.override]
    replaced = [item for item in groups if item.override]
    base, own = ConfigDefault(path=f"config{BUILT_IN}"), ConfigDefault(path="_self_")
    main.defaults_list = [base, *added, own, *replaced]


def _unescaped(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _unescaped(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_unescaped(item, key) for item in value]
    if isinstance(value, str) and PROMPT_KEYS.intersection(key.split(".")):
        return unescape(value, key)
    return value


def _keys_in(value: Any, path: str) -> Iterator[str]:
    """The settings that `value` touches when it is put at `path`."""
    for key in KEYS:
        if f"{path}.".startswith(f"{key}."):
            yield key
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _keys_in(item, f"{path}.{name}" if path else str(name))
