"""Names the settings of a report, and replaces those names by the user's labels.

A setting is named by its method, and by the keys that tell it from other settings of that method.
A label is matched to a setting by name and never by position, so it cannot land on the wrong curve.
"""

import re
from collections.abc import Collection, Container, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from rltrain.config.algorithms import ALGORITHMS, preset_name
from rltrain.config.names import method_name
from rltrain.support.errors import BadInput

if TYPE_CHECKING:
    from rltrain.report.groups import Group

# Where these keys are "auto", their values follow from whether a run has init_from.
FOLLOW_INIT_FROM = (
    "hparams.actor_lr",
    "hparams.critic_lr",
    "hparams.critic_warmup",
    "hparams.cloning",
    "noise.name",
    "noise.sigma",
    "network.normalize_obs",
)

Config = dict[str, Any]  # The keys are dotted.


def method(config: Mapping[str, Any]) -> str:
    """Returns the user's label, or else the agent and whose settings it had, as "td3 (auto)"."""
    preset = preset_name(config)
    if preset == "paper":
        preset = ALGORITHMS[config["algo"]["name"]].paper_label
    name = method_name(config)
    return f"{name} ({preset})" if preset and not config["log"]["label"] else name


def names(configs: Sequence[Config], methods: Sequence[str]) -> list[str]:
    """Returns a distinct name for each config, which begins with its method."""
    found: list[str] = []
    for config, method in zip(configs, methods, strict=True):
        namesakes = [c for c, other in zip(configs, methods, strict=True) if other == method]
        keys = label(config, _distinguishing_keys(namesakes))
        found.append(unused(f"{method} {keys}".strip(), found))
    return found


def unused(name: str, taken: Container[str]) -> str:
    """Numbers a name that is taken, since different values can read alike, as 1 and "1" do."""
    names = (name if n == 1 else f"{name} ({n})" for n in count(1))
    return next(name for name in names if name not in taken)


def varying(configs: Sequence[Config]) -> list[str]:
    """Returns the keys whose values differ between the configs."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({repr(config.get(key, ...)) for config in configs}) > 1]


def _distinguishing_keys(configs: Sequence[Config]) -> list[str]:
    """Returns the keys that vary, less those that a name implies, as noise=ou implies a sigma."""
    keys = varying(configs)
    own = [key for key in keys if key.startswith("own.")]
    if own and len({label(config, own) for config in configs}) == len(configs):
        return own  # The other keys follow from the user's own, or need no mention beside them.

    def follows(key: str) -> bool:
        name = f"{key.partition('.')[0]}.name"
        if key in FOLLOW_INIT_FROM and "init_from" in keys:
            name = "init_from"
        pairs = {(config.get(name), repr(config.get(key, ...))) for config in configs}
        return key != name and name in keys and len(pairs) == len(dict(pairs))

    telling = [key for key in keys if not follows(key)]
    # gamma=auto differs by environment, where it would give one setting several names.
    others = [key for key in telling if key != "hparams.gamma"]
    if others and len({label(config, others) for config in configs}) == len(configs):
        telling = others
    return sorted(telling, key=lambda key: not key.endswith(".name"))


def label(config: Config, keys: Sequence[str]) -> str:
    """Returns text such as "tau=0.5 noise=ou"."""

    def short(key: str) -> str:
        if key == "algo._target_":
            return "agent"
        if key.count(".") == 1 and key.endswith(".name"):
            return key.removesuffix(".name")
        return re.sub(r"^(hparams|env\.kwargs|algo\.kwargs|own)\.", "", key)

    shown = [key for key in keys if key in config and (config[key] or key != "algo._target_")]
    return " ".join(f"{short(key)}={config[key]}" for key in shown)


def rename(environments: Mapping[str, Sequence["Group"]], labels: Any) -> dict[str, str]:
    """Applies the user's `labels=` to the groups, and returns the new label of each old name."""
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
            raise _refusal("labels= would give two settings the same label.", settings)
    return chosen


def _pairs(labels: Any, settings: Collection[str]) -> list[tuple[str, str]]:
    """Returns each name with its label. In a list, a label is its own name: TD3 finds td3."""
    if isinstance(labels, dict):
        pairs = list(labels.items())
    elif isinstance(labels, list):
        pairs = [(label, label) for label in labels]
    else:
        raise _refusal(f"labels={labels} names no setting.", settings)
    for name, label in pairs:
        if label == "" or not isinstance(label, str | int | float):
            raise _refusal(f"The label of {name} is not text.", settings)
    return [(str(name), str(label)) for name, label in pairs]


def _named(name: str, settings: Collection[str]) -> list[str]:
    """Returns the settings of this name, or else the one whose name holds all of its words."""
    words = _words(name.removeprefix("algo="))
    exact = [s for s in settings if words in map(_words, _spellings(s))]
    if exact:
        return exact
    partly = [s for s in settings if words and set(words) <= _parts(s)]
    if len(partly) > 1:  # The keys and their order may tell the settings apart.
        partly = [s for s in partly if words in map(_words, _spellings(_keys(s)))] or partly
    if len(partly) != 1:
        fits = "several settings" if partly else "no setting"
        raise _refusal(f"In labels=, {name} is the name of {fits}.", settings)
    return partly


def _spellings(setting: str) -> list[str]:
    """Returns a setting's name with and without its keys and its preset."""
    without_preset = re.sub(r"^(\S+) \([^\d)][^)]*\)", r"\1", setting)
    return [setting, _values(setting), without_preset, _values(without_preset)]


def _keys(setting: str) -> str:
    """Returns a setting's name without its method: "td3 (auto) tau=0.5" gives "tau=0.5"."""
    return re.sub(r"^[^=]* (?=[\w.]+=)", "", setting)


def _values(setting: str) -> str:
    """Returns a setting's name without its keys: "td3 tau=0.5" gives "td3 0.5"."""
    return re.sub(r"(?<!\S)[\w.]+=", "", setting)


def _plain(text: str) -> list[str]:
    """Returns the words of a text, without the signs that a key cannot hold on the command line."""
    return re.findall(r"[\w.+-]+", text, re.ASCII)


def _words(text: str) -> list[str | float]:
    return [_comparable(word) for word in _plain(text)]


def _comparable(word: str) -> str | float:
    """Returns a form in which 1e-3 equals 0.001, and TD3 equals td3."""
    return float(word) if re.fullmatch(r"-?\d+\.?\d*(e[+-]?\d{1,2})?", word) else word.lower()


def _parts(setting: str) -> set[str | float]:
    """Returns a setting's words, and the name of each class in it without the module."""
    classes = re.findall(r"\.([A-Za-z_]\w*)", setting)
    return {*_words(setting), *map(str.lower, classes)}


def _refusal(cause: str, settings: Collection[str]) -> BadInput:
    """Returns an error that lists a name which the user can type for each setting."""
    short = [" ".join(_plain(_values(setting))) for setting in settings]
    names = [
        name if name and short.count(name) == 1 else " ".join(_plain(setting))
        for name, setting in zip(short, settings, strict=True)
    ]
    listed = [
        f"  {name}, which means {setting}" for name, setting in zip(names, settings, strict=True)
    ]
    remedy = f"Labels go by name, as in 'labels={{{names[0]}:Ours}}'. The names are:"
    return BadInput("\n".join([f"{cause} {remedy}", *listed]))
