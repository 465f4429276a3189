"""Turns a composed config into plain values, with its ${...} references filled in."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config import own_keys
from rltrain.config.yaml_files import MOST_VALUES
from rltrain.support.errors import BadInput

MOST_RESOLVED = 5 * MOST_VALUES  # Several files, each within its own limit, make up a config.
REFERENCE = re.compile(r"\$\{(\.*)([\w.\[\]-]+)\}")  # Its groups are the leading dots and the key.


def resolve(config: DictConfig) -> dict[str, Any]:
    """Returns the settings as plain values, without Hydra's own."""
    with resolving(config):
        return values_of(config)


@contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Lets `values_of` work. Entering is slow, so a sweep does it once for many runs."""
    _refuse_explosion(config)
    hydra = HydraConfig.instance()
    callers_config = hydra.cfg  # Another Hydra application may be calling rltrain.train.
    try:
        if "hydra" in config:
            hydra.set_config(config)
        yield
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"{error.full_key}: {reason}. Give it a value.") from None
    finally:
        hydra.cfg = callers_config


def values_of(config: DictConfig) -> dict[str, Any]:
    """Does the work of `resolve`, inside a `resolving` block."""
    values = {}
    for key in config:
        if key == "hydra":
            continue
        value = config[key]
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        values[str(key)] = value
    return own_keys.gathered(values)


def _refuse_explosion(config: DictConfig) -> None:
    """Refuses references that multiply, as when each value names the one before ten times."""
    root = OmegaConf.to_container(config)
    being_counted = set()

    @cache
    def size(path: tuple[str, ...]) -> int:
        if path in being_counted:  # The references form a circle, which OmegaConf explains.
            return 0
        node: Any = root
        for part in path:
            node = _children(node).get(part)
        parts = [(*path, key) for key in _children(node)]
        if isinstance(node, str):
            for dots, name in REFERENCE.findall(node):
                start = path[: -len(dots)] if dots else ()
                parts.append((*start, *re.findall(r"[\w-]+", name)))
        being_counted.add(path)
        total = 1 + sum(map(size, parts))
        being_counted.remove(path)
        return total

    try:
        fits = size(()) <= MOST_RESOLVED
    except RecursionError:
        fits = False
    if not fits:
        raise BadInput(f"The ${{...}} references come to over {MOST_RESOLVED:,} values. Use fewer.")


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, dict):
        return {str(key): value for key, value in node.items()}
    if isinstance(node, list):
        return {str(index): value for index, value in enumerate(node)}
    return {}
