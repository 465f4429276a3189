"""Turns a composed config into plain values."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.yaml_files import MOST_VALUES
from rltrain.support.errors import BadInput


def resolve(config: DictConfig) -> dict[str, Any]:
    """The settings as plain values, without Hydra's own."""
    with resolving(config):
        return values_of(config)


@contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Lets `values_of` work. Entering is slow, so a sweep does it once for many runs."""
    _refuse_explosion(config)
    hydra = HydraConfig.instance()
    callers = hydra.cfg  # rltrain.train may be called from another Hydra application
    try:
        if "hydra" in config:
            hydra.set_config(config)
        yield
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise BadInput(f"{error.full_key}: {reason}. Give it a value.") from None
    finally:
        hydra.cfg = callers


def values_of(config: DictConfig) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        is_section = OmegaConf.is_config(value)
        return (
            OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            if is_section
            else value
        )

    return {str(key): plain(config[key]) for key in config if key != "hydra"}


def _refuse_explosion(config: DictConfig) -> None:
    """Values that each name the one before ten times over would take for ever to fill in."""
    root, open_paths = OmegaConf.to_container(config), set()

    @cache
    def size(path: tuple[str, ...]) -> int:
        node: Any = root
        for part in path:
            node = _children(node).get(part)
        if path in open_paths:  # a circle, which OmegaConf explains
            return 0
        open_paths.add(path)
        parts = [(*path, key) for key in _children(node)]
        for dots, name in re.findall(
            r"\$\{(\.*)([\w.\[\]-]+)\}", node if isinstance(node, str) else ""
        ):
            parts.append((*path[: -len(dots) or 0], *re.findall(r"[\w-]+", name)))
        total = 1 + sum(map(size, parts))
        open_paths.remove(path)
        return total

    try:
        fits = size(()) <= 5 * MOST_VALUES
    except RecursionError:
        fits = False
    if not fits:
        raise BadInput(
            f"The ${{...}} references come to over {5 * MOST_VALUES:,} values. Use fewer."
        )


def _children(node: Any) -> dict[str, Any]:
    items = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    return {str(key): value for key, value in items}
