"""Settings as YAML that Hydra and this module read back alike."""

import re
from collections.abc import Callable
from typing import Any

import yaml

HEADER = "# rltrain run settings, format "


def version(text: str) -> int | None:
    """The format that a run's config.yaml names in its first line."""
    header = re.match(rf"{HEADER}(\d+)", text)
    return int(header[1]) if header else None


def render(config: dict[str, Any]) -> str:
    return yaml.dump(escaped(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def parse(text: str) -> Any:
    return _map_text(yaml.load(text, _Loader), lambda s: re.sub(r"(\\*)\1\\\$\{", r"\1${", s))


def escaped(value: Any) -> Any:
    """With its text protected from Hydra's interpolation."""
    return _map_text(value, lambda s: re.sub(r"(\\*)\$\{", r"\1\1\\${", s))


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would let the later of two equal keys win."""
        names = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(names)) < len(names):
            raise ValueError(f"it has the key {max(names, key=names.count)} twice")
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quoted if it starts like a number, so that no reader takes it for a mistyped one."""
        style = "'" if re.match(r"\W?\s?\d", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)

# Hydra reads 1e6 as a number and PyYAML as text. With this they agree, and such text is quoted.
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d[\d_.]*[eE][-+]?\d+$"), list("-+0123456789")
    )
