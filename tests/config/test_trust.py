import json
import sys
from pathlib import Path

import pytest
import yaml

import micl
from micl.config.migrations import FORMAT_1
from micl.config.trust import check_builtin_components
from micl.errors import InputError
from tests.color_detector import make_image, save_model

HELPER_SOURCE = """
from dataclasses import dataclass
from tests.color_detector import ColorArchitecture

@dataclass(frozen=True)
class Component(ColorArchitecture):
    pass
"""
BACKBONE = {"_target_": "micl.backbones.dinov2.DinoV2", "name": "vit_small_patch14_reg4_dinov2.lvd142m"}


@pytest.mark.parametrize(
    "target",
    [
        "helper.Component",
        "micl_helper.models.a.Component",
        "micl.__main__.main",
        "micl.models.__init__.Component",
        "micl.data.voc.Path",
        "micl.data.voc.TaggedPhotos",
        "micl.data.voc.torch.nn.Linear",
        "micl.data.voc.VOC.__init__.__globals__",
        "micl.data.voc:torch.nn.Linear",
        "micl.data.voc.VOC\n",
        "micl.data.names.NameIndex",
        "micl.commands.train.Settings",
        "micl.data.absent.Component",
        None,
    ],
)
def test_a_name_that_is_not_a_builtin_dataclass_is_rejected_at_any_depth(target):
    for config in ({"_target_": target}, BACKBONE | {"layers": [{"key": {"_target_": target}}]}):
        with pytest.raises(InputError, match="allow_custom_code=true"):
            check_builtin_components(config, Path("model.json"))


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "local-dir:.", "vgg16.tv_in1k:/model"])
def test_a_backbone_outside_the_timm_registry_is_rejected(name):
    with pytest.raises(InputError, match="allow_custom_code=true"):
        check_builtin_components(BACKBONE | {"name": name}, Path("model.json"))


def test_every_migrated_model_component_is_builtin():
    targets = [migration.target or name for name, migration in FORMAT_1.items()]
    components = [{"_target_": name} for name in targets if name.startswith(("micl.models.", "micl.ops."))]
    assert len(components) > 3
    assert check_builtin_components([BACKBONE, *components], Path("model.json")) is None


@pytest.fixture
def received_run(tmp_path, monkeypatch):
    """A run whose model and data source are in its own, importable `received_helper.py`."""
    monkeypatch.chdir(save_model(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    Path("received_helper.py").write_text(HELPER_SOURCE)
    component, model_path = {"_target_": "received_helper.Component"}, Path("model/model.json")
    model_path.write_text(json.dumps(json.loads(model_path.read_text()) | {"architecture": component}))
    Path("config.yaml").write_text(yaml.safe_dump({"data": component}))
    Path("pseudo_labels.json").write_text("{}")
    make_image().save("a.png")
    yield
    sys.modules.pop("received_helper", None)


@pytest.mark.parametrize(
    "run_command",
    [
        lambda: micl.load("."),
        lambda: micl.load(".", allow_custom_code="false"),
        lambda: micl.predict("model=.", "images=a.png", "allow_custom_code=false"),
        lambda: micl.evaluate("data.root=.", model="."),
        lambda: micl.export(model=".", format="onnx", out="a.onnx"),
        lambda: micl.export(model=".", format="yolo", out="dataset"),
    ],
)
def test_no_command_imports_a_received_module_by_default(received_run, run_command):
    with pytest.raises(InputError, match="allow_custom_code"):
        run_command()
    assert "received_helper" not in sys.modules


def test_allow_custom_code_loads_a_received_module(received_run):
    assert micl.load(".", allow_custom_code=True, accelerator="cpu").predict("a.png").names == ["red"]
    assert "received_helper" in sys.modules
