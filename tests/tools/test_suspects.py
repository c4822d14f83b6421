import csv

import pytest
import yaml

from micl.config import components
from micl.data.noise import add_false_tags
from micl.data.synthetic import compose_scenes
from micl.data.voc import VOC
from micl.structures import PRESENT


@pytest.mark.parametrize(("listed", "expected"), [("false", "1.000"), ("true", "0.000"), ("none", "0.500")])
def test_auroc_measures_how_the_file_ranks_the_false_tags(run_tool, tmp_path, listed, expected):
    compose_scenes(tmp_path / "VOC2007", trainval=12, test=1)
    source = VOC(root=tmp_path)
    config = {"data": components.to_config(source), "false_tags": 0.2, "seed": 3}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    data = source.training()
    is_true, is_tagged = data.tags == PRESENT, add_false_tags(data, 0.2, 3).tags == PRESENT
    is_listed = {"false": is_tagged & ~is_true, "true": is_true, "none": is_true & ~is_true}[listed]
    rows = [[data.photos[row].name, data.classes[label], 0.1] for row, label in is_listed.nonzero().tolist()]
    with (tmp_path / "suspect_tags.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "tag", "confidence"], *rows])
    assert run_tool("suspects", tmp_path) == (0, f"{tmp_path}: {expected}\n")
