from pathlib import Path

import pytest

from micl.errors import InputError
from micl.runs.output_guard import OutputFormat, check_new_output, check_output_files, list_run_files

OUTPUT = "earlier output"
RUN_CONFIG = f"training_data: {'a' * 64}\n"
FORMATS = [OutputFormat("test output", ".json", lambda path: path.read_text() == OUTPUT)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "finished/config.yaml": RUN_CONFIG,
        "finished/detections.json": OUTPUT,
        "stopped/config.yaml": RUN_CONFIG,
        "received/report.html": "",
        "received/model/model.json": OUTPUT,
        "project/config.yaml": "training_data: images/\n",
        "project/model/model.json": OUTPUT,
        "project/model/weights.safetensors": "",
        "input.json": OUTPUT,
        "earlier.json": OUTPUT,
        "other.json": "{}",
        "empty.json": "",
    }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    Path("directory.json").mkdir()
    Path("hard_link.json").hardlink_to("input.json")
    for link, target in {
        "symlink.json": "input.json",
        "run_file_link.json": "finished/detections.json",
        "dangling.json": "stopped/metrics.json",
        "run_link": "finished",
        "finished/metrics.json": "../earlier.json",
    }.items():
        Path(link).symlink_to(target)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("input.json", "replace the input"),
        ("hard_link.json", "replace the input"),
        ("symlink.json", "replace the input"),
        ("absent/../input.json", "replace the input"),
        ("finished/detections.json", "belongs to the run"),
        ("finished/metrics.json", "belongs to the run"),
        ("finished/absent/../detections.json", "belongs to the run"),
        ("run_link/detections.json", "belongs to the run"),
        ("run_file_link.json", "belongs to the run"),
        ("dangling.json", "belongs to the run"),
        ("stopped/Metrics.json", "belongs to the run"),
        ("stopped/model/model.json", "belongs to the run"),
        ("stopped/stages/start/new.json", "belongs to the run"),
        ("stopped/report.html/new.json", "belongs to the run"),
        ("received/detections.json", "belongs to the run"),
        ("project/model/model.json", "belongs to the run or model"),
        ("other.json", "does not contain test output"),
        ("directory.json", "does not contain test output"),
        ("other.json/new.json", "not a writable directory"),
        ("new.txt", r"ending in \.json"),
    ],
)
def test_an_output_that_would_lose_data_is_rejected(name, message):
    with pytest.raises(InputError, match=message):
        check_output_files([Path(name)], FORMATS, [Path("input.json"), None])


@pytest.mark.parametrize(
    "name",
    [
        "earlier.json",
        "empty.json",
        "absent/new.JSON",
        "finished/val.json",
        "finished/stages/../val.json",
        "finished/val/metrics.json",
        "project/detections.json",
        "project/model/detections.json",
    ],
)
def test_a_new_file_or_an_earlier_output_is_accepted(name):
    assert check_output_files([Path(name)], FORMATS, [Path("input.json"), Path("absent.json")]) is None


def test_a_run_is_recognized_from_inside_its_directory(monkeypatch):
    monkeypatch.chdir("finished")
    with pytest.raises(InputError, match="belongs to the run"):
        check_output_files([Path("detections.json")], FORMATS)


def test_the_target_of_a_linked_run_file_is_an_input():
    with pytest.raises(InputError, match=r"replace the input finished/metrics\.json"):
        check_output_files([Path("earlier.json")], FORMATS, list_run_files(Path("finished")))


@pytest.mark.parametrize(
    ("name", "message"),
    [("earlier.json", "exists"), ("absent/../project", "exists"), ("stopped/model", "belongs to the run")],
)
def test_a_new_output_must_be_unused(name, message):
    check_new_output(Path("directory.json"))
    with pytest.raises(InputError, match=message):
        check_new_output(Path(name))
