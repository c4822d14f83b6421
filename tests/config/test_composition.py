"""Overrides on a small schema. `test_conf.py` covers the shipped configs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
from hydra import compose, initialize_config_dir, version
from omegaconf import OmegaConf
from pydantic import PositiveInt

from micl.config import composition
from micl.config.components import Partial
from micl.errors import InputError


@dataclass(frozen=True)
class CrossEntropy: ...


@dataclass(frozen=True)
class Mean:
    order: int


@dataclass(frozen=True)
class Head:
    loss: Any
    width: int = 8
    layers: tuple[int, ...] = (1,)
    file: Path | None = None
    optimizer: Literal["adamw"] | Partial = "adamw"


@dataclass(frozen=True)
class OtherHead:
    width: int
    depth: int = 2
    recipe: str = "none"


class Callback:
    def __init__(self, directory: str | Path | None = None, run: "Undefined" = None):  # noqa: F821
        self.path = directory


@dataclass(frozen=True)
class Trainer:
    devices: PositiveInt = 1
    precision: Literal["auto", "32"] = "auto"


@dataclass(frozen=True)
class Settings:
    head: Any
    second: Any
    out: Path
    loss: Any = None
    seed: int = 0
    name: str = ""
    classes: tuple[str, ...] | None = None
    from_: Path | None = None
    trainer: Trainer = field(default_factory=Trainer)
    callbacks: dict[str, Partial | Callback] | list[Partial | Callback] | None = None


GLOBAL = "# @package _global_\n"
FILES = {
    "job.yaml": "defaults: [_self_, {loss: bce}, {recipe: small}, {experiment: null}]\nout: run\nseed: 3",
    "recipe/small.yaml": GLOBAL + f"head: {{_target_: {__name__}.Head, width: 9, loss: '${{loss}}'}}\n"
    f"second: {{_target_: {__name__}.Head, width: '${{head.width}}', loss: '${{loss}}'}}",
    "recipe/best.yaml": GLOBAL + "defaults: [small, _self_]\nhead: {width: 64}",
    "experiment/wide.yaml": GLOBAL + "defaults: [{override /recipe: best}]\nseed: 7",
    "loss/bce.yaml": f"_target_: {__name__}.CrossEntropy",
    "loss/mean.yaml": f"_target_: {__name__}.Mean\norder: 5",
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        (directory / name).write_text(text, encoding="utf-8")
    return directory


@pytest.fixture
def load(tmp_path):
    directory = write_files(tmp_path / "conf", FILES)
    return lambda *argv, **keywords: composition.compose_settings(
        "job", Settings, ["--config-path", directory, *argv], keywords
    )


def test_a_recipe_can_extend_another_and_interpolations_follow_overrides(load):
    assert load("recipe=best").second == Head(CrossEntropy(), 64)
    assert load("head.width=3").second.width == 3


@pytest.mark.parametrize("override", ["+experiment=wide", "experiment=wide", "++experiment=[wide]"])
def test_an_experiment_overlays_the_recipe_and_the_command_line_wins(load, override):
    assert ((settings := load(override)).head.width, settings.seed) == (64, 7)
    assert ((settings := load(override, "seed=1", "recipe=small")).head.width, settings.seed) == (9, 1)


@pytest.mark.parametrize("override", ["second.loss=bce", "loss@second.loss=bce", "+loss@second.loss=bce"])
def test_a_group_with_a_package_replaces_that_node_alone(load, override):
    settings = load(override, "loss=mean")
    assert (settings.head.loss, settings.second.loss) == (Mean(5), CrossEntropy())


def test_a_text_key_is_not_a_group_even_if_it_has_the_name_of_one(load):
    assert load(f"head._target_={__name__}.OtherHead", "head.recipe=best").head.recipe == "best"


def test_a_key_below_an_interpolation_changes_a_copy_of_the_final_node(load):
    settings = load("second.loss.order=2", "loss=mean", "loss.order=4")
    assert (settings.head.loss, settings.second.loss) == (Mean(4), Mean(2))


def test_plus_adds_or_sets_a_key_and_tilde_restores_its_default(load):
    settings = load("+trainer.devices=2", "++trainer.precision=32", "++name=a", "~seed", "~second.width")
    assert (settings.trainer, settings.name, settings.seed) == (Trainer(2, "32"), "a", 0)
    assert (settings.head.width, settings.second.width) == (9, 8)
    assert load("~seed=3", "head.layers=[1,2]", "head.layers.1=5").head.layers == (1, 5)
    assert load("+experiment=wide", "~recipe", "head=null", "second=null").seed == 7


def test_the_command_line_can_interpolate_keys_variables_and_resolvers(load, monkeypatch):
    monkeypatch.setenv("DEVICE_COUNT", "6")
    settings = load(
        "+base=4",
        "seed=${base}",
        "head.layers=[${seed},${head.width}]",
        "trainer.devices=${oc.env:DEVICE_COUNT}",
        "name=${second.width}",
    )
    assert (settings.seed, settings.head.layers, settings.trainer.devices, settings.name) == (
        4,
        (4, 9),
        6,
        "9",
    )


@pytest.mark.parametrize(
    "text",
    ["photo (1), copy.jpg", "it's=b", "${seed}", r"a\${b}\c", "a${", "[x]", "é 猫", "007", "~$a", "???"],
)
def test_paths_and_text_are_literal(load, text):
    callback = [f"+callbacks.a._target_={__name__}.Callback", f"callbacks.a.directory={text}"]
    for settings in (
        load(f"out={text}", f"name={text}", *callback),
        load(*callback, out=Path(text), name=text),
    ):
        assert (settings.out, settings.name, settings.callbacks["a"]().path) == (Path(text), text, text)


def test_a_path_in_a_file_can_begin_with_a_tilde(load, tmp_path):
    write_files(tmp_path, {"experiment/home.yaml": GLOBAL + "out: ~/runs"})
    assert load("+experiment=home", config_dir=tmp_path).out == Path.home() / "runs"


def test_an_experiment_without_its_package_line_is_an_error(load, tmp_path):
    write_files(tmp_path, {"experiment/local.yaml": "seed: 1"})
    with pytest.raises(InputError, match="@package _global_"):
        load("+experiment=local", config_dir=tmp_path)


def test_a_literal_path_stays_literal_through_an_interpolation(load):
    assert load("head.file=${a} b", "second=${head}").second.file == Path("${a} b")


def test_the_items_of_a_list_of_strings_are_literal(load):
    expected = ("猫", "sea lion (adult)", "1.50", "true", "a,b", "${seed}")
    assert load("classes=[猫, sea lion (adult),1.50,true,'a,b','${seed}']").classes == expected


def test_from_sets_the_field_with_a_trailing_underscore(load):
    assert load("from=runs/a").from_ == load(from_="runs/a").from_ == Path("runs/a")
    assert load("from=null").from_ is None


def test_strings_and_keywords_give_the_same_settings(load):
    expected = load("recipe=best", "head.layers=[2,3]", "trainer.devices=2", "trainer.precision=32", "out=x")
    trainer = {"devices": 2, "precision": "32"}
    for value in trainer, OmegaConf.create(trainer), Trainer(2, "32"):
        assert load(recipe="best", out=Path("x"), trainer=value, **{"head.layers": (2, 3)}) == expected


def test_a_mapping_is_merged_into_a_component_and_is_otherwise_a_plain_value(load):
    settings = load(
        "head={layers:[4]}", callbacks={"a": {"_target_": f"{__name__}.Callback", "run": {"a.b": 1, 2: 3}}}
    )
    assert settings.head == Head(CrossEntropy(), 9, (4,))
    assert settings.callbacks["a"].keywords == {"run": {"a.b": 1, 2: 3}}


def test_a_new_target_keeps_the_common_keys_and_drops_the_others(load):
    assert load("head.depth=5", f"head._target_={__name__}.OtherHead").head == OtherHead(9, 5)
    assert load("head.depth=5", head=OtherHead(3)).head == OtherHead(3, 5)
    optimizer = load("head.optimizer.order=1", f"head.optimizer._target_={__name__}.Mean").head.optimizer
    assert optimizer() == Mean(1)


def test_a_new_target_in_a_file_drops_inherited_keys_but_not_its_own(load, tmp_path):
    text = GLOBAL + f"head: {{_target_: {__name__}.OtherHead, depth: 5}}"
    write_files(tmp_path, {"experiment/a.yaml": text, "experiment/b.yaml": text.replace("depth", "dept")})
    assert load("+experiment=a", config_dir=tmp_path).head == OtherHead(9, 5)
    with pytest.raises(InputError, match=r"Did you mean 'head\.depth'"):
        load("+experiment=b", config_dir=tmp_path)


def test_python_objects_reach_the_settings_unchanged(load):
    @dataclass(frozen=True)
    class LocalLoss: ...

    callback, loss = Callback("${a}"), LocalLoss()
    settings = load(callbacks=[callback], loss=loss)
    assert settings.callbacks[0] is callback and settings.second.loss is loss
    assert load(callbacks={"a": callback}).callbacks["a"] is callback


def test_each_way_to_extend_the_search_path_finds_an_experiment(load, tmp_path, monkeypatch):
    text = GLOBAL + "seed: 11\nname: ${hydra:runtime.choices.recipe}"
    files = {"experiment/mine.yaml": text, "__init__.py": "", "out/decoy.yaml": ""}
    directory = write_files(tmp_path / "my configs, é (${a})", files)
    package = write_files(tmp_path / "user_configs", files)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    primary = "defaults: [job, _self_]\nhydra: {searchpath: ['pkg://user_configs']}"
    write_files(tmp_path, {"primary/main.yaml": primary})
    for settings in (
        load("--config-dir", directory.name, "+experiment=mine", "out=run"),
        load(config_dir=directory, experiment="mine"),
        load(f"hydra.searchpath=[file://{package}]", "+experiment=mine"),
        load(f"hydra.searchpath=['file://{directory}']", "+experiment=mine"),
        load("hydra.searchpath=[pkg://user_configs]", "+experiment=mine"),
        load(**{"hydra.searchpath": [directory]}, experiment="mine"),
        load("-cd", "primary", "-cn", "main.yaml", "+experiment=mine"),
    ):
        assert (settings.seed, settings.name) == (11, "small")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1", "broken.yaml"),
        ("seed: ${absent}", "seed: Interpolation key 'absent' not found"),
        ("sede: 1", "Did you mean 'seed'"),
        ("name: ???", "'name' is not set"),
        ("defaults: [{override /loss: maen}]", "Did you mean 'mean'"),
    ],
)
def test_an_invalid_config_file_is_reported_with_its_cause(load, tmp_path, text, message):
    write_files(tmp_path, {"experiment/broken.yaml": GLOBAL + text})
    with pytest.raises(InputError, match=message):
        load("+experiment=broken", config_dir=tmp_path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sede=1", "Did you mean 'seed'"),
        ("+sede=1", "Did you mean 'seed'"),
        ("~sede", "Did you mean 'seed'"),
        ("~seed=4", "does not match the value 3"),
        ("width=1", "The config has head.width"),
        ("head.widht=1", "Did you mean 'head.width'"),
        ("head.layers.4=1", "Unknown key|list of"),
        ("seed.value=1", "Unknown key 'seed.value'"),
        ("trainer.device=1", "Did you mean 'trainer.devices'"),
        ("recipe=bets", "Did you mean 'best'"),
        ("recipe=oicr", "'oicr'. Valid names: best, .*small"),
        ("recipe=best,small", "-m"),
        ("loss@head.loss=maen", "Did you mean 'mean'"),
        ("absent@head=a", "no config group 'absent'"),
        ("+experiment=wid", "Did you mean 'wide'"),
        ("seed=one", "seed=one"),
        ("seed=1,2", "-m"),
        ("seed=[1", "cannot be parsed"),
        ("seed", "key=value"),
        ("=1", "Unknown key"),
        ("out=", "'out' is not set"),
        ("head._target_=no.such", "cannot import"),
        ("trainer.devices=0", "greater than 0"),
        ("hydra.searchpath=[file:///no/such]", "does not exist"),
        ("hydra.searchpath=[pkg://no_such_package]", "does not exist"),
    ],
)
def test_an_invalid_override_is_reported_with_its_cause(load, override, message):
    with pytest.raises(InputError, match=message):
        load(override)


def test_the_hydra_state_of_the_caller_is_preserved(load, tmp_path):
    with initialize_config_dir(str(tmp_path / "conf/loss"), version_base="1.2"):
        load()
        assert (compose("mean").order, str(version.getbase())) == (5, "1.2")
