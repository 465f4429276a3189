import runpy

from helpers import ROOT

from rltrain.config.parse import keys
from rltrain.config.schema import Settings
from rltrain.config.stored import differences

PAGE = (ROOT / "docs/keys.md").read_text()


def test_the_page_of_keys_is_what_the_schema_gives(capsys):
    runpy.run_path(str(ROOT / "scripts/list-keys"), run_name="__main__")
    assert capsys.readouterr().out == PAGE, "run: scripts/list-keys > docs/keys.md"


def test_every_key_has_a_meaning():
    set_by_groups = {"algo.name", "noise.name", "replay.name"}
    assert {key for key, _ in keys(Settings) if f"`{key}`" not in PAGE} == set_by_groups


def test_a_name_covers_its_parts_and_not_its_namesakes():
    old = {"env": {"kwargs": {"g": 1}}, "noise": {"sigma": 1, "sigma_2": 1}}
    new = {"env": {"kwargs": {"g": 2}}, "noise": {"sigma": 2, "sigma_2": 2}}
    assert differences(old, new, ("env.kwargs", "noise.sigma")) == ["noise.sigma_2: 1 -> 2"]


def test_options_that_share_a_key_give_it_one_resume_rule():
    rules = {(key, field.metadata["resume"]) for key, field in keys(Settings)}
    assert len(rules) == len(dict(rules))
