"""Says which preset a sweep's runs start from, since the default depends on the environment."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from omegaconf import DictConfig

from rltrain.config.composing.composer import Composer


class Preset(NamedTuple):
    env: str
    algo: str
    option: str  # "default" where that did not come to `auto`
    description: str  # as a single run prints it

    @property
    def source(self) -> str:
        """The same for runs that start from the same settings."""
        return self.description if self.option == "default" else self.option


def preset_of(composer: Composer, config: DictConfig) -> Preset:
    choices = config.hydra.runtime.choices
    env, algo, option = (choices.get(group) or "" for group in ("env", "algo", "preset"))
    return Preset(env, algo, option, composer.describe_preset(config))


def overview(presets: Sequence[Preset]) -> str:
    """A line, or one for each source of settings if the runs did not all get the same."""
    sources: dict[tuple[str, str], set[str]] = defaultdict(set)  # by environment and algorithm
    descriptions: dict[str, str] = {}
    for preset in presets:
        sources[preset.env, preset.algo].add(preset.source)
        # `auto` is called the default only if it is that for all.
        known = descriptions.setdefault(preset.source, preset.description)
        if known != preset.description:
            descriptions[preset.source] = preset.option
    if len(descriptions) == 1:
        (description,) = descriptions.values()
        return f"  preset  {description or 'none, since the config file has all the settings'}"
    if any(len(found) > 1 for found in sources.values()):
        options = dict.fromkeys(preset.option for preset in presets)
        return f"  preset  {', '.join(options)}, as swept"
    lines = ["  preset  not the same for all, so the runs differ in their settings too:"]
    for source, description in descriptions.items():
        lines.append(f"    {', '.join(_names(presets, source))}: {description}")
    lines.append("  To give them all the same, add preset=auto or preset=paper.")
    return "\n".join(lines)


def _names(presets: Sequence[Preset], source: str) -> list[str]:
    """The environments that have it, with the algorithm where another one's differs."""
    elsewhere = {preset.env for preset in presets if preset.source != source}
    names = (
        f"{preset.algo} on {preset.env}" if preset.env in elsewhere else preset.env
        for preset in presets
        if preset.source == source
    )
    return list(dict.fromkeys(names))
