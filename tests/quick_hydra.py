"""Spares Hydra the work that it would repeat in each of the tests' thousands of commands.

Composing takes Hydra a fifth of a second, which is longer than most of the tests' runs take. The
overrides, and every file that a test has written, still go through Hydra as they do for a user.
"""

import pickle
from contextlib import contextmanager
from unittest import mock

from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType

from rltrain.config.schema import is_task_file

_load = ConfigRepository.load_config
_merge = ConfigLoaderImpl._compose_config_from_defaults_list
_choices = defaults_list._create_interpolation_map
_kept = {}


def _once(key, make):
    """Returns a copy, since Hydra changes what it is given. Unpickling is the quickest way."""
    if key not in _kept:
        _kept[key] = pickle.dumps(make())
    return pickle.loads(_kept[key])


def _load_shipped_file_once(repo, config_path):
    source = repo._find_object_source(config_path, ObjectType.CONFIG)
    if source and source.provider in ("hydra", "rltrain", "schema"):
        return _once((source.provider, config_path), lambda: _load(repo, config_path))
    return _load(repo, config_path)


def _merge_shipped_files_once(loader, defaults, repo):
    key = tuple((default.config_path, default.package) for default in defaults)
    providers = [source.provider for source in repo.get_sources()]
    has_folder = any(name.startswith(("user", "hydra.searchpath")) for name in providers)
    if has_folder or any(is_task_file(path) for path, _ in key):
        return _merge(loader, defaults, repo)
    return _once(key, lambda: _merge(loader, defaults, repo))


def _choices_if_needed(overrides, defaults, self_added):
    if any(default.is_interpolation() for default in defaults):
        return _choices(overrides, defaults, self_added)
    return None


@contextmanager
def installed():
    merging = "_compose_config_from_defaults_list"
    with (
        mock.patch.object(ConfigRepository, "load_config", _load_shipped_file_once),
        mock.patch.object(ConfigLoaderImpl, merging, _merge_shipped_files_once),
        mock.patch.object(defaults_list, "_create_interpolation_map", _choices_if_needed),
        mock.patch.object(ConfigStore, "__deepcopy__", lambda store, _: store, create=True),
    ):
        yield
