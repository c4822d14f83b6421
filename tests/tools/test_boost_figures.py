import re

import pytest

from micl.data.synthetic import compose_scenes

TINY_BOOSTING = [
    *("scan.window=[32,32]", "scan.max_pixels=20000", "pool=100", "bags.windows=10"),
    *("descent.stumps=5", "descent.candidates=50", "negatives.sample_size=100"),
]


@pytest.mark.slow
def test_every_method_is_reported_and_a_second_call_reuses_the_results(run_tool, tmp_path, monkeypatch):
    monkeypatch.setenv("MICL_CACHE", str(tmp_path / "cache"))
    compose_scenes(tmp_path / "VOC2007", trainval=12, test=4)
    for path in tmp_path.glob("VOC2007/Annotations/*.xml"):
        path.write_text(path.read_text().replace("<name>cup</name>", "<name>horse</name><pose>Left</pose>"))
    output_directory = tmp_path / "figures"
    arguments = [
        "--voc",
        tmp_path,
        "--out",
        output_directory,
        "--seeds",
        1,
        *TINY_BOOSTING,
        "--classes",
        "horse",
    ]

    status, output = run_tool("boost-figures", *arguments)
    assert status == 0
    methods = re.findall(r"^\| (\w\S*Boost)", output, re.M)
    assert methods == ["MILBoost", "CR-MILBoost", "ISRBoost", "GMBoost", "LogitBoost"]
    assert {path.name for path in output_directory.glob("*.png")} == {"figure5.png", "figure6.png"}

    inodes = {path: path.stat().st_ino for path in output_directory.rglob("*.json")}
    assert run_tool("boost-figures", *arguments)[0] == 0
    assert len(inodes) == 5 and inodes == {path: path.stat().st_ino for path in inodes}
