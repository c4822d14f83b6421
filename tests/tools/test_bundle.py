import json
import os
import random
import shutil
import subprocess
import sys
import tracemalloc
from importlib import import_module, metadata
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
from PIL import Image

from micl.data.synthetic import compose_scenes
from micl.errors import InputError

TINY = "+experiment=paper_tiny"


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    names = ("inputs", "parts", "run", "wheels")
    return SimpleNamespace(**{name: import_module(f"offline.{name}") for name in names})


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def write_images(directory, count):
    directory.mkdir(parents=True)
    for index in range(count):
        Image.frombytes("RGB", (32, 32), random.Random(index).randbytes(3072)).save(
            directory / f"{index}.png"
        )


def write_wheel(directory, name, version, requirements=(), tag="py3-none-any"):
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in requirements]
    with ZipFile(path := directory / f"{name}-{version}-{tag}.whl", "w") as archive:
        archive.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(headers))
        archive.writestr(f"{name}-{version}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}")
    return path


def test_parts_round_trip_within_their_size_and_in_bounded_memory(offline, tmp_path):
    (tmp_path / "content").mkdir()
    (tmp_path / "large").write_bytes(expected := random.Random(0).randbytes(30_000_000))
    (tmp_path / "content/a link").symlink_to(tmp_path / "large")
    tracemalloc.start()
    hashes = offline.parts.write_parts(tmp_path / "content", tmp_path, 14_000_001)
    offline.run.unpack_parts({tmp_path / name: digest for name, digest in hashes.items()}, tmp_path / "copy")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [(tmp_path / name).stat().st_size for name in hashes][:-1] == [14_000_001] * 2
    assert not (tmp_path / "copy/a link").is_symlink()
    assert (tmp_path / "copy/a link").read_bytes() == expected
    assert peak_bytes < 8_000_000


def test_every_missing_or_damaged_part_is_named_before_unpacking(offline, tmp_path):
    write_images(tmp_path / "content", 2)
    parts = offline.parts.write_parts(tmp_path / "content", tmp_path, 2000)
    (tmp_path / "part-0001").unlink()
    (tmp_path / "part-0003").write_bytes(b"x" * 2000)
    with pytest.raises(SystemExit) as error:
        offline.run.unpack_parts(
            {tmp_path / name: digest for name, digest in parts.items()}, tmp_path / "copy"
        )
    assert error.value.code.split("\n  ")[1:] == [
        f"{tmp_path}/part-0001 is missing.",
        f"{tmp_path}/part-0003 is damaged.",
    ]
    assert not (tmp_path / "copy").exists()


def test_runner_rejects_another_python_version(offline, tmp_path):
    (path := tmp_path / "manifest.json").write_text('{"python_version": "3.99", "machine": "x86_64"}')
    with pytest.raises(SystemExit, match=r"is for Python 3\.99 on x86_64"):
        offline.run.read_manifest(path)


def test_wheels_are_resolved_for_the_target_and_omit_its_packages(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    requirements = [
        *("Installed.Large>=2", "outdated>=2", "installed_base[http]"),
        "compiled; platform_machine == 'aarch64' and python_version == '3.99'",
        "absent; platform_machine != 'aarch64'",
    ]
    project = write_wheel(tmp_path, "project", "1", requirements)
    write_wheel(tmp_path, "installed_base", "1", ["client; extra == 'http'", "absent; extra == 'ftp'"])
    write_wheel(tmp_path, "client", "1")
    write_wheel(tmp_path, "outdated", "2")
    write_wheel(tmp_path, "outdated", "3")
    write_wheel(tmp_path, "compiled", "1", ["outdated<3"], "cp399-cp399-manylinux_2_24_aarch64")
    write_wheel(tmp_path, "compiled", "2", [], "cp399-cp399-manylinux_2_34_aarch64")
    (tmp_path / "freeze.txt").write_text(
        "# comment\nInstalled_Large==2.1.0a0+cu128\r\noutdated==1\ninstalled-base==1\nclient @ file:///client\n"
    )
    installed_versions = offline.wheels.read_installed_versions(tmp_path / "freeze.txt")
    target = offline.wheels.Target("3.99", "manylinux_2_28_aarch64", installed_versions)
    offline.wheels.collect_wheels(project, [], target, tmp_path / "wheels")
    assert [name.split("-")[:2] for name in list_files(tmp_path / "wheels")] == [
        ["client", "1"],
        ["compiled", "1"],
        ["installed_base", "1"],
        ["outdated", "2"],
        ["project", "1"],
    ]


def test_runner_installs_nothing_if_the_target_lacks_a_requirement(offline, tmp_path, capfd):
    write_wheel(tmp_path, "project", "1", ["absent_dependency"])
    with pytest.raises(SystemExit, match="--installed"):
        offline.run.install_wheels(tmp_path, tmp_path / "packages")
    assert "absent" in capfd.readouterr().err
    assert not (tmp_path / "packages").exists()


def test_only_the_files_that_the_run_reads_are_staged(offline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "my images", 5)
    Path("tags.csv").write_text("image,tags\n0.png,cat\n1.png,cat\n2.png,dog\n3.png,dog\n")
    Path("configs/experiment").mkdir(parents=True)
    Path("configs/experiment/mine.yaml").write_text("# @package _global_\nseed: 3\n")
    Path("configs/notes.txt").touch()
    overrides = ["data=tags", "data.root=my images", "data.tags=tags.csv", "data.holdout=0"]
    overrides.append("+experiment=[paper_tiny,mine]")
    manifest = offline.inputs.stage_inputs(
        [*overrides, "--config-dir", "configs"], tmp_path / "staged", False
    )
    prefix = f"inputs{tmp_path}"
    expected = ["configs/experiment/mine.yaml", *(f"my images/{index}.png" for index in range(4)), "tags.csv"]
    assert list_files(tmp_path / "staged") == [f"{prefix}/{name}" for name in expected]
    assert manifest["arguments"] == overrides
    assert dict(manifest["paths"]) == {
        "data.root": f"{prefix}/my images",
        "data.tags": f"{prefix}/tags.csv",
        "--config-dir": f"{prefix}/configs",
        "store.root": "store",
    }


def test_dataset_that_depends_on_an_absolute_path_is_rejected(offline, tmp_path):
    write_images(tmp_path / "dataset/images", 4)
    (tmp_path / "dataset/labels").mkdir()
    for index in range(4):
        (tmp_path / f"dataset/labels/{index}.txt").write_text(f"{index % 2} 0.5 0.5 0.5 0.5")
    (config := tmp_path / "data.yaml").write_text(f"path: {tmp_path}/dataset\ntrain: images\nnames: [a, b]")
    overrides = [TINY, "data=yolo", f"data.root={config}", "data.holdout=0"]
    with pytest.raises(InputError, match="cannot be relocated"):
        offline.inputs.stage_inputs(overrides, tmp_path / "absolute", False)
    config.write_text("path: dataset\ntrain: images\nnames: [a, b]")
    offline.inputs.stage_inputs(overrides, tmp_path / "relative", False)
    assert len(list_files(tmp_path / "relative")) == 9


def test_staged_weights_are_found_by_the_hub_client(offline, tmp_path, monkeypatch):
    import huggingface_hub

    (snapshot := tmp_path / "models--timm--vgg16.tv_in1k/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "model.safetensors").write_text("weights")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: snapshot / name)
    offline.inputs.stage_weights(SimpleNamespace(name="vgg16.tv_in1k"), tmp_path / "hub")
    path = huggingface_hub.try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors", tmp_path / "hub")
    assert Path(path).read_text() == "weights"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "."], "already exists"),
        (["--part-size", "0"], "--part-size 0"),
        (["--python-version", "312"], "--python-version 312"),
        (["--platform", "linux"], "--platform linux"),
        (["--installed", "notes.txt"], "no name==version line"),
        (["data.root=absent"], "does not exist"),
    ],
)
def test_invalid_arguments_write_nothing(run_tool, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("text")
    status, output = run_tool("bundle", "--out", "bundle", "--platform", "manylinux_2_28_x86_64", *arguments)
    assert status == 2 and message in output
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_bundle_trains_and_resumes_without_a_network_or_the_original_files(run_tool, tmp_path):
    isolation = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolation, "true"]).returncode:
        pytest.skip("needs network namespaces")
    source, target = tmp_path / "build machine", tmp_path / "target machine"
    compose_scenes(source / "scenes", trainval=6, test=2)
    pins = [f"{package.name}=={package.version}\n" for package in metadata.distributions()]
    # antlr4 is a dependency of omegaconf, and is built from source.
    pins = [pin for pin in pins if not pin.startswith(("omegaconf", "antlr4"))]
    (source / "freeze.txt").write_text("".join(pins))
    status, output = run_tool(
        *("bundle", "--out", source / "bundle", "--part-size", 0.5, "--installed", source / "freeze.txt"),
        *("--proposals", TINY, f"data.root={source}/scenes", f"store.root={source}/store", "seed=5"),
        *("curriculum.max_rounds=1", "trainer.accelerator=cpu"),
    )
    assert status == 0, output
    (source / "bundle").rename(target)
    shutil.rmtree(source)
    parts = list(target.glob("part-*"))
    assert len(parts) > 1

    def run_bundle(*overrides):
        command = [*isolation, sys.executable, target / "run.py", "out=my run", "seed=7", *overrides]
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "Installing 3 wheels" in run_bundle("until=start")
    (root,) = target.glob("micl-*")
    for package in (
        "micl",
        "omegaconf",
        "antlr4",
    ):  # pip does not compile, so bytecode shows which copy was imported.
        assert (root / "packages" / package / "__pycache__").is_dir()
    # Proposals that the run computed would be newer than the manifest.
    proposal_files = list(root.glob("content/store/proposals-*/*/*.npy"))
    assert len(proposal_files) == 8
    assert all(path.stat().st_mtime <= (target / "manifest.json").stat().st_mtime for path in proposal_files)
    assert not (tmp_path / "my run/metrics.json").exists()

    for part in parts:
        part.unlink()
    assert "Installing" not in run_bundle()
    assert 0 <= json.loads((tmp_path / "my run/metrics.json").read_text())["map"] <= 100
    assert "\nseed: 7\n" in (tmp_path / "my run/config.yaml").read_text()
