"""Gives settings the user's labels. A label goes by its setting's name, never by its place."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rltrain.report.groups import Group
from rltrain.support.errors import BadInput


def rename(environments: Mapping[str, Sequence[Group]], labels: Any) -> dict[str, str]:
    """Returns the label of each setting that has got one."""
    settings = sorted({group.label for groups in environments.values() for group in groups})
    chosen: dict[str, str] = {}
    for name, label in _pairs(labels, settings):
        for setting in _named(name, settings):
            if chosen.setdefault(setting, label) != label:
                raise _refusal(f"labels= names {setting} twice.", settings)
    for groups in environments.values():
        for group in groups:
            group.label = chosen.get(group.label, group.label)
        if len({group.label for group in groups}) < len(groups):
            raise _refusal("labels= would give two settings one label.", settings)
    return chosen


def _pairs(labels: Any, settings: Collection[str]) -> list[tuple[str, str]]:
    """Each name and its label. In a list, a label is also the name: TD3 finds td3."""
    if isinstance(labels, dict):
        pairs = list(labels.items())
    elif isinstance(labels, list):
        pairs = [(label, label) for label in labels]
    else:
        raise _refusal(f"labels={labels} names no setting.", settings)
    for name, label in pairs:
        if label == "" or not isinstance(label, str | int | float):
            raise _refusal(f"The label of {name} is no text.", settings)
    return [(str(name), str(label)) for name, label in pairs]


def _named(name: str, settings: Collection[str]) -> list[str]:
    """The settings that have this name, or else the one whose name holds all of its words."""
    words = _words(name.removeprefix("algo="))
    if exact := [s for s in settings if words in (_words(s), _words(_values(s)))]:
        return exact
    partly = [s for s in settings if words and set(words) <= _parts(s)]
    if len(partly) != 1:
        fits = "several settings" if partly else "no setting"
        raise _refusal(f"In labels=, {name} is the name of {fits}.", settings)
    return partly


def _values(setting: str) -> str:
    return re.sub(r"(?<!\S)[\w.]+=", "", setting)


def _plain(text: str) -> list[str]:
    """Its words, without the signs that a key cannot hold on the command line."""
    return re.findall(r"[\w.+-]+", text, re.ASCII)


def _words(text: str) -> list[str | float]:
    return [_comparable(word) for word in _plain(text)]


def _comparable(word: str) -> str | float:
    """So that 1e-3 is 0.001, and TD3 is td3."""
    return float(word) if re.fullmatch(r"-?\d+\.?\d*(e[+-]?\d{1,2})?", word) else word.lower()


def _parts(setting: str) -> set[str | float]:
    """Its words, and each class's name without its module."""
    classes = re.findall(r"\.([A-Za-z_]\w*)", setting)
    return {*_words(setting), *map(str.lower, classes)}


def _refusal(cause: str, settings: Collection[str]) -> BadInput:
    short = [" ".join(_plain(_values(setting))) for setting in settings]
    names = [
        name if name and short.count(name) == 1 else " ".join(_plain(setting))
        for name, setting in zip(short, settings, strict=True)
    ]
    listed = [f"  {name}: for {setting}" for name, setting in zip(names, settings, strict=True)]
    remedy = f"Labels go by name, as in 'labels={{{names[0]}:Ours}}'. The names are:"
    return BadInput("\n".join([f"{cause} {remedy}", *listed]))
