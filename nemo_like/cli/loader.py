"""Hydra's composition, with the user's files first and a record of who set what.

Hydra has no public hook for either, so this subclasses its loader. Its version is pinned.
"""

import os
from collections.abc import Iterator
from typing import Any, cast

import hydra._internal.hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.default_element import ConfigDefault, GroupDefault, ResultDefault
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from nemo_like.cli import run_config, schemas, sweep_metric
from nemo_like.cli.escapes import PROMPT_KEYS, unescape
from nemo_like.cli.messages import explain
from nemo_like.cli.origins import Origins, origins_of
from nemo_like.cli.schemas import BUILT_IN, SchemaSource
from nemo_like.cli.yaml_files import CONF, YamlFolder
from nemo_like.errors import UserError


def install() -> None:
    vars(hydra._internal.hydra)["ConfigLoaderImpl"] = Loader


class Loader(ConfigLoaderImpl):
    # The algorithm of the config that is being composed, as soon as that is known.
    _algorithm: str | None = None

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        self._algorithm = None
        try:
            composed = super().load_configuration(
                config_name, overrides, run_mode, from_shell, validate_sweep_overrides
            )
        except HydraException as error:
            raise UserError(explain(error, self._algorithm)) from None
        except ValueError as error:  # Hydra's class for a malformed choice or defaults list.
            raise UserError(str(error)) from None
        origins_of(composed).algorithm = self._algorithm or ""
        schemas.forget_user_types(composed)
        if run_mode == RunMode.RUN:
            self._trace(origins_of(composed), config_name, overrides)
            _expand_home_in_run_dir(composed)
        elif validate_sweep_overrides:  # Without this, Hydra only wants to know the mode.
            sweep_metric.prepare_search(composed)
        return composed

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        composed = super().load_sweep_config(master_config, sweep_overrides)
        origins = origins_of(composed)
        origins.derived_direction = origins_of(master_config).derived_direction
        swept_keys = _swept_keys(master_config)
        for override in OverridesParser.create().parse_overrides(sweep_overrides):
            if override.key_or_group in swept_keys:
                origins.swept[override.key_or_group] = str(override.value())
        return composed

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        _put_built_ins_last(self.repository.get_sources())
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        _put_built_ins_last(repo.get_sources())  # hydra.searchpath may have added folders.
        if config_name:
            _build_on_built_in_config(config_name, repo, parsed)
        for override in parsed:
            if not override.is_sweep_override():
                override._value = _unescaped(override.value(), override.key_or_group)
        return parsed, repo

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        for default in defaults:
            path = str(default.config_path)
            if isinstance(_source_with(path, repo), SchemaSource):
                self._algorithm = schemas.algorithm_at(path) or self._algorithm
        return super()._compose_config_from_defaults_list(defaults, repo)

    def _trace(self, origins: Origins, config_name: str | None, overrides: list[str]) -> None:
        """Go through the files and the overrides again, and note which keys the user set."""
        parsed, repo = self._parse_overrides_and_create_caching_repo(config_name, overrides)
        plan = create_defaults_list(
            repo, config_name, parsed, prepend_hydra=True, skip_missing=False
        )
        known_keys = schemas.job_keys(origins.algorithm)
        for default in plan.defaults:
            path = str(default.config_path)
            source = _source_with(path, repo)
            if isinstance(source, YamlFolder) and not source.is_built_in and _has_built_in(path):
                origins.replacing.append(source.file(path))
            if not _is_users_choice(default, plan, repo):
                continue
            if path.startswith("algorithm/"):
                origins.given.add("algorithm.name")
                if _is_ours(source):
                    continue  # A preset's values are the defaults of that algorithm.
            values = OmegaConf.to_container(self._load_single_config(default, repo).config)
            keys = set(_keys_in(values, "", known_keys))
            if "model.name" in keys:
                origins.model_is_preset = _group_of(path) == "model" and _has_built_in(path)
            origins.given |= keys
        for override in plan.config_overrides:
            keys = set(_keys_in(override.value(), override.key_or_group, known_keys))
            if override.is_delete():
                origins.given -= keys
                continue
            origins.given |= keys
            if "model.name" in keys:
                origins.model_is_preset = False


def _is_users_choice(default: ResultDefault, plan: DefaultsList, repo: IConfigRepository) -> bool:
    """Whether the user wrote this config or asked for it, unlike conf/config.yaml's defaults."""
    path = str(default.config_path)
    source = _source_with(path, repo)
    is_algorithm_schema = isinstance(source, SchemaSource) and schemas.algorithm_at(path)
    if not isinstance(source, YamlFolder) and not is_algorithm_schema:
        return False  # It is the job's schema, or one of Hydra's own configs.
    if not _is_ours(source) or not _is_ours(_source_with(default.parent or path, repo)):
        return True
    group = "algorithm" if is_algorithm_schema else _group_of(path)
    return group in plan.overrides.override_choices


def _group_of(path: str) -> str:
    return path.rpartition("/")[0]


def _is_ours(source: ConfigSource | None) -> bool:
    if isinstance(source, YamlFolder):
        return source.is_built_in
    return isinstance(source, SchemaSource)


def _has_built_in(path: str) -> bool:
    has_file = (CONF / f"{path.removesuffix(BUILT_IN)}.yaml").is_file()
    return has_file or schemas.algorithm_at(path) is not None


def _source_with(path: str, repo: IConfigRepository) -> ConfigSource | None:
    for source in repo.get_sources():
        if source.is_config(path):
            return source
    return None


def _put_built_ins_last(sources: list[ConfigSource]) -> None:
    """The first source that has a file wins. Hydra wants its own store at the very end."""
    *others, hydra_store = sources
    ordered: list[ConfigSource] = []
    for source in others:
        if source.scheme() == "file":
            source = YamlFolder(source.provider, source.full_path())
        if not _is_ours(source):
            ordered.append(source)
    sources[:] = [*ordered, YamlFolder("main", f"file://{CONF}"), SchemaSource(), hydra_store]


def _build_on_built_in_config(
    config_name: str, repo: CachingConfigRepository, overrides: list[Override]
) -> None:
    """A user's main file that names no base gets conf/config.yaml, for its schema and groups."""
    main = repo.load_config(config_name)
    if main is None:
        return
    if run_config.is_of_a_run(main):
        built_in = repo.load_config(f"config{BUILT_IN}")
        assert built_in is not None
        run_config.adapt(main, built_in, {override.key_or_group for override in overrides})
        return
    defaults = main.defaults_list or []
    if any(isinstance(item, ConfigDefault) and not item.is_self() for item in defaults):
        return
    new_groups, overridden_groups = [], []
    for item in defaults:
        if not isinstance(item, GroupDefault):
            continue
        # conf/config.yaml has chosen in each of its groups, so the user's choice is an override.
        if item.override or (CONF / str(item.group).lstrip("/")).is_dir():
            item.override = True
            overridden_groups.append(item)
        else:
            new_groups.append(item)
    base = ConfigDefault(path=f"config{BUILT_IN}")
    main.defaults_list = [base, *new_groups, ConfigDefault(path="_self_"), *overridden_groups]


def _swept_keys(master_config: DictConfig) -> set[str]:
    """The keys that a sweep varies, on the command line or in hydra.sweeper.params."""
    params = master_config.hydra.sweeper.get("params") or {}
    overrides = [f"{key}={values}" for key, values in params.items()]
    overrides += cast(list[str], OmegaConf.to_container(master_config.hydra.overrides.task))
    parsed = OverridesParser.create().parse_overrides(overrides)
    return {override.key_or_group for override in parsed if override.is_sweep_override()}


def _expand_home_in_run_dir(composed: DictConfig) -> None:
    """No shell expands `hydra.run.dir=~/run`, and Hydra would make a folder that is named ~."""
    written = OmegaConf.to_container(composed.hydra.run, resolve=False)
    assert isinstance(written, dict)
    composed.hydra.run.dir = os.path.expanduser(written["dir"])


def _unescaped(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return {name: _unescaped(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_unescaped(item, key) for item in value]
    if isinstance(value, str) and PROMPT_KEYS.intersection(key.split(".")):
        return unescape(value, key)
    return value


def _keys_in(value: Any, path: str, known_keys: list[str]) -> Iterator[str]:
    """The settings that `value` touches when it is put at `path`."""
    for key in known_keys:
        if f"{path}.".startswith(f"{key}."):
            yield key
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _keys_in(item, f"{path}.{name}".lstrip("."), known_keys)
