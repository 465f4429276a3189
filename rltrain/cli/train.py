"""`rltrain train`, the command when none is named: trains one run, or a sweep of them."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.completion_plugin import CompletionPlugin
from omegaconf import DictConfig, OmegaConf

from rltrain.config import yaml_files
from rltrain.config.checks import validate
from rltrain.config.compose import Composer
from rltrain.config.interpolation import resolve
from rltrain.config.overrides import Request, train_request
from rltrain.config.unused import applicable
from rltrain.runs.status import conclude
from rltrain.support import search
from rltrain.support.errors import BadInput, suggest
from rltrain.support.terminal import say
from rltrain.training.launch import follow_repeated_run, is_sweep, train_one


@search.command()
def main(arguments: list[str]) -> int:
    request = train_request(arguments)
    composer = Composer(request.config_folders, request.config_name)
    if request.completion:
        return _complete(composer, request.overrides)
    config = composer.compose(request.overrides, sweep=request.multirun and not request.show)
    if request.show:
        print(_shown(config, request), end="")
        return 0
    for note in follow_repeated_run(request):
        say(note)
    if is_sweep(config, request):
        from rltrain.sweep.launch import sweep

        return sweep(request, composer, config)
    return conclude(train_one(composer, config))


def _complete(composer: Composer, arguments: list[str]) -> int:
    """Runs Hydra's shell completion, which calls the command again with query=SHELL."""
    plugins: Any = Plugins.instance().discover(CompletionPlugin)
    shells = {plugin.provides(): plugin for plugin in plugins}
    action, _, shell = " ".join(arguments).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in shells:
        raise BadInput(
            'Write eval "$(rltrain -sc install=bash)". The supported shells are '
            f"{', '.join(shells)}."
        )
    plugin = shells[shell](composer.loader)
    if action == "query":
        with suppress(HydraException, BadInput):  # A half-typed line completes to nothing.
            plugin.query(composer.name)
    else:
        getattr(plugin, action)()
    return 0


def _shown(config: DictConfig, request: Request) -> str:
    """Returns what --cfg prints: the settings, or the part of them that --package names."""
    shown: Any = {}
    if request.show != "job":
        shown["hydra"] = OmegaConf.to_container(config.hydra, enum_to_str=True)
    if request.show != "hydra":
        settings = asdict(validate(resolve(config)))
        own = settings.pop("own")
        # A key that is asked for by name is shown even if it does not apply.
        is_one_key = "." in (request.package or "")
        shown |= (settings if is_one_key else applicable(settings)) | own
    path = request.package.split(".") if request.package else []
    for key in path:
        if not isinstance(shown, dict) or key not in shown:
            known = shown if isinstance(shown, dict) else ()
            raise BadInput(f"--package: there is no {request.package}. {suggest(key, known)}")
        shown = shown[key]
    return yaml_files.render(shown) if isinstance(shown, dict) else f"{shown}\n"
