import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import roc_auc_score

import micl
from micl.boosting.estimator import LOSSES
from micl.commands.boost import Settings
from micl.config import composition
from micl.data.formats.detections import write_detections
from micl.data.images import open_image
from micl.data.one_class import OneClass
from micl.data.synthetic import compose_scenes
from micl.data.voc import VOC
from micl.errors import InputError
from micl.pipelines.boosting import BoostingSession
from micl.structures import Detections

SMALL_OVERRIDES = [
    *("class_name=Cup", "scan.window=[32,32]", "scan.max_pixels=20000", "pool=600", "bags.windows=30"),
    *("descent.stumps=40", "descent.candidates=200", "descent.sample=600", "negatives.sample_size=400"),
]
SMALL_COMMITTEE = ["method.committee.members=3", "method.committee.stumps=25"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    compose_scenes(directory, trainval=40, test=16)
    source = OneClass(VOC(root=directory), "cup")
    data = source.training()
    boxes = [
        Detections(ground_truth.boxes, torch.ones(len(ground_truth.boxes)), ground_truth.labels)
        for ground_truth in source.truth(data)
    ]
    write_detections(directory / "seeds.json", data.photos, data.classes, boxes)
    return directory


def make_overrides(scenes, *extra):
    return [f"data.root={scenes}", f"store.root={scenes / 'store'}", *SMALL_OVERRIDES, *extra]


def create_session(scenes):
    overrides = make_overrides(scenes, f"seed_boxes={scenes / 'seeds.json'}", "out=unused")
    settings = composition.compose_settings("boost", Settings, overrides, {})
    inputs = settings.read_inputs()
    pipeline = settings.create_pipeline(inputs)
    pipeline = replace(pipeline, seed_boxes=pipeline.seed_boxes[:6])
    return BoostingSession(pipeline, inputs.training, settings.store, settings.seed)


def compose_method(*overrides):
    required = ["class_name=cup", "out=unused", "seed_boxes=unused.json"]
    return composition.compose_settings("boost", Settings, [*required, *overrides], {}).method


def test_every_method_classifies_test_images_and_yields_a_distinct_detector(scenes):
    session, steps = create_session(scenes), set()
    options = ["rebuild_bags=true", "committee.one_run=true"]
    variants = [[f"method={name}"] for name in LOSSES if name != "cr_milboost"]
    variants += [SMALL_COMMITTEE, *([*SMALL_COMMITTEE, f"method.{option}"] for option in options)]
    test_data = OneClass(VOC(root=scenes), "cup").evaluation()
    images = [open_image(image_info.path) for image_info in test_data.photos]
    for overrides in variants:
        detector = session.fit(compose_method(*overrides))
        steps.add(detector.steps.numpy().tobytes())
        top_scores = [detections.scores[0] for detections in detector.detect(images)]
        assert roc_auc_score(test_data.tags[:, 0], top_scores) > 0.85, overrides
    assert len(steps) == len(variants)
    independent = create_session(scenes).fit(compose_method(*variants[-1]))
    assert torch.equal(independent.steps, detector.steps), "earlier fits must not change the result"


def test_low_confidence_bags_lower_scores_when_used_as_negatives(scenes, monkeypatch):
    session = create_session(scenes)
    confidences = torch.ones(session.bags.rows.shape)
    confidences[:8] = 0.1
    monkeypatch.setattr("micl.pipelines.boosting.compute_confidences", lambda members, bags: confidences)
    score_sums = []
    for option in (False, True):
        detector = session.fit(compose_method(*SMALL_COMMITTEE, f"method.loss.doubtful_as_negative={option}"))
        images = [open_image(session.data.photos[index].path) for index, _ in session.windows[:8]]
        score_sums.append(sum(detections.scores[0] for detections in detector.detect(images)))
    assert score_sums[1] < score_sums[0]


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "logitboost"])
def test_command_and_estimator_use_the_same_loss_for_each_method(name):
    assert compose_method(f"method={name}").loss == LOSSES[name]


@pytest.mark.slow
def test_boosted_run_supports_predict_evaluate_and_rerun(scenes, tmp_path):
    overrides = make_overrides(
        scenes, *SMALL_COMMITTEE, f"seed_boxes={scenes / 'seeds.json'}", f"out={tmp_path / 'run'}"
    )
    detector = micl.boost(*overrides)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["tags"]["map"] > 90 and metrics["map"] > 0
    assert "10 seed boxes" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert detector.predict(scenes / "JPEGImages/000041.jpg", min_score=0).names[0] == "cup"
    evaluated = micl.evaluate(
        f"data.root={scenes}", "data.classes=[cup]", model=tmp_path / "run", out=tmp_path / "m.json"
    )
    assert evaluated["map"] == metrics["map"]
    micl.boost(*overrides)
    assert json.loads((tmp_path / "run/metrics.json").read_text()) == metrics


@pytest.mark.slow
def test_finished_run_rejects_a_different_evaluation_split(scenes, tmp_path):
    micl.boost(*make_overrides(scenes, "method=milboost", "data.eval_split=null"), out=tmp_path)
    with pytest.raises(InputError, match="scored on other"):
        micl.boost(*make_overrides(scenes, "method=milboost"), out=tmp_path)


def test_ground_truth_boxes_do_not_affect_training_without_seed_boxes(scenes, tmp_path):
    scrambled = shutil.copytree(scenes, tmp_path / "scrambled")
    for path in (scrambled / "Annotations").iterdir():
        path.write_text(re.sub(r"min>\d+<", "min>1<", path.read_text()))
    for root, out in ((scenes, "a"), (scrambled, "b")):
        micl.boost(*make_overrides(root, *SMALL_COMMITTEE), out=tmp_path / out)
    weights = [(tmp_path / out / "model/weights.safetensors").read_bytes() for out in "ab"]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["method=logitboost"], "needs seed_boxes"),
        (["class_name=cups"], "Did you mean 'cup'"),
        (["method=milboost", "method.rebuild_bags=true"], "need method=cr_milboost"),
        (["scan.window=[4,400]"], "No tagged image has a proposal"),
    ],
)
def test_invalid_settings_raise_a_descriptive_error(scenes, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        micl.boost(*make_overrides(scenes, *overrides), out=tmp_path / "run")
