"""Runs the manual's commands and Python blocks in one directory, on synthetic images with tiny networks."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from micl.cli import main as cli
from micl.config import composition
from micl.data.formats.detections import write_detections
from micl.data.synthetic import compose_scenes
from micl.data.voc import VOC
from micl.structures import Detections
from tests import small_runs
from tests.manual import PAGES, ROOT, read_blocks, write_file_block

LAUNCHER = "submitit_slurm"
SKIPPED_COMMANDS = ("make ", "docker ", "sbatch ", LAUNCHER)
"""`.ci/run` runs the make targets, test_slurm.py runs the SLURM commands, and CI has no Docker."""
BOOST = [
    "pool=300",
    "bags.windows=10",
    "descent.stumps=5",
    "descent.candidates=50",
    "negatives.sample_size=100",
]
BOOST += ["method.committee.members=2", "method.committee.stumps=3"]


def split_commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def shrink_job(command, overrides):
    """Returns `overrides`, followed by overrides that make the job tiny."""
    overrides = [override.replace("paper_cpu", "paper_tiny") for override in overrides]
    if command == "boost":
        return [*overrides, *BOOST]
    if command not in ("train", "prepare"):
        return overrides
    if not any(override.startswith("data.root=") for override in overrides):
        overrides.append("data.root=VOCdevkit")  # Avoids the download.
    if not any(
        "paper" in override for override in overrides if override.startswith(("recipe=", "+experiment="))
    ):
        return [*overrides, *small_runs.FAST_BUILT_IN]
    overlays = [override for override in overrides if override.startswith("+experiment=")]
    names = dict.fromkeys(["paper_tiny", *re.findall(r"(?<=[=\[,])\w+", " ".join(overlays))])
    return [
        *(override for override in overrides if override not in overlays),
        f"+experiment=[{','.join(names)}]",
    ]


def create_inputs(directory):
    """Creates the files that the manual refers to."""
    voc = directory / "VOCdevkit/VOC2007"
    compose_scenes(voc, trainval=14, test=6)
    names = dict(zip(VOC(root=voc).training().classes, ("cat", "dog", "horse", "person"), strict=True))
    for path in voc.glob("Annotations/*.xml"):
        path.write_text(re.sub(r"(?<=<name>)[^<]+", lambda match: names[match[0]], path.read_text()))
    for source, copy in (("trainval", "train"), ("test", "val")):
        shutil.copy(voc / f"ImageSets/Main/{source}.txt", voc / f"ImageSets/Main/{copy}.txt")
    for name in ("VOCdevkit/VOC2012", "voc07-mini", "four"):
        shutil.copytree(voc, directory / name)
    source = VOC(root=voc)
    for data, images, table, boxes, split in (
        (source.training(), "photos", "tags.csv", "boxes.json", "Train"),
        (source.evaluation(), "checked", "checked.csv", "checked.json", "Test"),
    ):
        ground_truth, rows = source.truth(data), ["image,tags"]
        detections = [
            Detections(truth.boxes, torch.ones(len(truth.boxes)), truth.labels) for truth in ground_truth
        ]
        write_detections(directory / boxes, data.photos, data.classes, detections)
        (directory / images).mkdir()
        for index, (image_info, truth) in enumerate(zip(data.photos, ground_truth, strict=True)):
            shutil.copy(image_info.path, directory / images)
            rows.append(f"{image_info.name},{';'.join(data.classes[label] for label in data.present(index))}")
            write_inria_image(
                directory / "INRIAPerson" / split,
                image_info,
                truth.boxes[truth.labels == data.classes.index("person")],
            )
        (directory / table).write_text("\n".join(rows))
    shutil.copytree(directory / "INRIAPerson/Test", directory / "inria-horses")
    Image.open(data.photos[0].path).save(directory / "photo.jpg")
    assert cli.main(["proposals", f"images={voc}/JPEGImages", "out=selective_search_data/all.npz"]) == 0


def write_inria_image(split, image_info, boxes):
    (image_directory := split / ("pos" if len(boxes) else "neg")).mkdir(parents=True, exist_ok=True)
    shutil.copy(image_info.path, image_directory)
    text = "".join(" ".join(map(str, box)) + "\n" for box in boxes.long().clamp(min=1).tolist())
    (image_directory / f"{image_info.path.stem}_entires.groundtruth").write_text(text)


@pytest.mark.slow
def test_every_command_and_python_block_runs(tmp_path, monkeypatch):
    settings, executed, names = composition.compose_settings, set(), {}
    monkeypatch.setattr(
        composition,
        "compose_settings",
        lambda name, schema, overrides, keys: settings(name, schema, shrink_job(name, overrides), keys),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MICL_CACHE", str(tmp_path / "cache"))
    create_inputs(tmp_path)
    for page in PAGES:
        for language, block in read_blocks(page):
            if not write_file_block(block, tmp_path) and language == "python":
                exec(block, names)
            for overrides in split_commands(block) if language == "sh" else ():
                if (
                    overrides[0] == "micl"
                    and (line := " ".join(overrides)) not in executed
                    and LAUNCHER not in line
                ):
                    executed.add(line)
                    assert cli.main(overrides[1:]) == 0, f"{page}: {line}"
    assert {line.split()[1] for line in executed} == set(cli.COMMANDS) - {"demo"}


@pytest.mark.slow
def test_the_tools_have_the_options_that_the_manual_gives_them():
    options = {}
    for overrides in (
        overrides
        for page in PAGES
        for language, block in read_blocks(page)
        if language == "sh"
        for overrides in split_commands(block)
    ):
        if overrides[0].startswith("tools/"):
            options.setdefault(overrides[0], set()).update(
                override for override in overrides if override.startswith("--")
            )
    assert "--voc" in options["tools/bench"]
    for tool, used in options.items():
        command = [sys.executable, ROOT / tool, "--help"]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        assert used <= set(re.findall(r"--[\w-]+", usage)), tool


def test_every_page_and_command_is_covered():
    assert set(PAGES[1:]) == {f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")}
    for page in PAGES:
        for language, block in read_blocks(page):
            if language != "sh":
                assert not re.search(r"^(micl |tools/)", block, re.M), f"{page}: mark the block as sh"
                continue
            for line in map(" ".join, split_commands(block)):
                assert line.startswith(("micl ", "tools/")) or any(
                    override in line for override in SKIPPED_COMMANDS
                ), line


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_to_a_heading_in_it(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
