import base64
import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from micl.evaluation.metrics import score_detections, score_tags, score_training
from micl.report.examples import MAX_GROUP_EXAMPLES
from micl.report.page import write_report
from micl.structures import UNKNOWN, Detections, Localization
from tests.report.records import make_dataset, make_record


def render_page(directory, record):
    write_report(directory / "report.html", record)
    page = (directory / "report.html").read_text(encoding="utf-8")
    return page, json.loads(re.search('id="data">(.*?)</script>', page)[1])


def get_section_ids(page):
    return re.findall(r'<section id="(\w+)"', page)


def get_tiles(page):
    return dict(re.findall("<h3>(.*?)</h3><strong>(.*?)</strong>", page))


def decode_pixels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).convert("RGBA"))


@pytest.fixture
def dataset(tmp_path):
    return make_dataset(tmp_path, ["cat", "dog"], 12)


def test_full_run_shows_every_section_and_its_metrics(tmp_path, dataset):
    record = make_record(*dataset)
    page, _ = render_page(tmp_path, record)
    assert get_section_ids(page) == ["classes", "rounds", "errors", "training", "evaluation", "suspects"]
    assert get_tiles(page)["mAP"] == f"{record.metrics['map']:.1f}"
    assert get_tiles(page)["CorLoc"] == f"{record.metrics['corloc']:.1f}"
    assert f"<td>{100 * record.metrics['rounds'][0]['selected']:.1f}</td>" in page
    assert record.backbone in page and record.warnings[0] in page


def test_tag_metrics_and_agreement_are_shown_without_ground_truth(tmp_path, dataset):
    page, _ = render_page(tmp_path, make_record(*dataset, has_boxes=False))
    assert list(get_tiles(page)) == ["Tag mAP", "Tag accuracy", "Agreement"]
    assert "Precision and recall of tags" in page and "Threshold" in page
    assert "CorLoc" not in page


def test_sections_without_data_are_omitted(tmp_path, dataset):
    record = make_record(*dataset, rounds=0)
    metrics = record.metrics | score_detections([], None, ["cat", "dog"], True) | {"tags": None}
    record = replace(
        record, metrics=metrics, evaluation=None, evaluation_ground_truth=None, detections=None, suspects=()
    )
    assert get_section_ids(render_page(tmp_path, record)[0]) == ["classes", "errors", "training"]


def test_evaluation_images_with_unknown_tags_show_no_errors(tmp_path, dataset):
    record = make_record(*dataset, has_boxes=False)
    unknown = replace(dataset[0], tags=torch.full_like(dataset[0].tags, UNKNOWN))
    metrics = record.metrics | {"tags": score_tags(record.detections, unknown, record.thresholds)}
    page, payload = render_page(tmp_path, replace(record, evaluation=unknown, metrics=metrics))
    assert {card["group"] for card in payload["evaluation"]} == {"true_positive"}
    assert list(get_tiles(page)) == ["Agreement"]


def test_run_without_detections_has_a_report(tmp_path, dataset):
    record, empty = make_record(*dataset), [Detections.join([])] * 12
    rounds = [replace(round_, selected=empty) for round_ in record.rounds]
    metrics = score_detections(empty, dataset[1], ["cat", "dog"], True) | score_training(
        empty, rounds, *dataset
    )
    record = replace(record, metrics=metrics, rounds=rounds, pseudo_labels=empty, detections=empty)
    page, payload = render_page(tmp_path, record)
    assert get_tiles(page) == {"mAP": "0.0", "CorLoc": "0.0", "COCO AP": "0.0"}
    assert {card["errorType"] for card in payload["training"]} == {"no_box"}


def test_card_shows_the_maps_of_its_own_class(tmp_path):
    data, ground_truth = make_dataset(tmp_path, ["ant", "cat", "dog"], 1)
    data.tags[0, 2] = 1
    record = make_record(data, ground_truth, rounds=1)
    saliency = torch.tensor([[[255, 0]], [[0, 255]]], dtype=torch.uint8)
    maps = [Localization(record.pseudo_labels[0], torch.tensor([[1, 3]], dtype=torch.int16), saliency)]
    rounds = [replace(record.rounds[0], detector=maps, segmenter=maps)]
    cards = render_page(tmp_path, replace(record, rounds=rounds))[1]["training"]
    assert [card["label"] for card in cards] == [0, 2]
    for index, card in enumerate(cards):
        for name in "saliency", "mask":
            red, _, blue, _ = decode_pixels(card["rounds"][0][name])[0].T.astype(int)
            assert (red - blue).argmax() == index


def test_page_size_is_bounded(tmp_path):
    page, payload = render_page(tmp_path, make_record(*make_dataset(tmp_path, ["cat"], 1000), rounds=1))
    assert len(payload["training"]) == 3 * MAX_GROUP_EXAMPLES
    assert len(page) < 200_000


def test_deleted_image_or_undecodable_title_does_not_prevent_the_report(tmp_path, dataset):
    dataset[0].photos[0].path.unlink()
    page, payload = render_page(tmp_path, replace(make_record(*dataset), title="caf\udce9"))
    assert {image["url"] for image in payload["images"]} == {None}
    assert "caf\\udce9" in page


def test_partial_ground_truth_is_shown_with_its_image_count(tmp_path, dataset):
    record, partial = make_record(*dataset), [None] * 3 + dataset[1][3:]
    assert "usable ground truth" not in render_page(tmp_path, record)[0]
    metrics = score_detections(record.detections, partial, ["cat", "dog"], True)
    metrics |= score_training(record.pseudo_labels, record.rounds, dataset[0], partial)
    record = replace(record, metrics=metrics, training_ground_truth=partial, evaluation_ground_truth=partial)
    assert render_page(tmp_path, record)[0].count("the 9 of 12 images with usable ground truth") == 2
