"""Synthetic run records, whose detections are jittered ground-truth boxes."""

from dataclasses import replace

import torch
from PIL import Image

from micl.evaluation.metrics import compute_display_thresholds, score_detections, score_tags, score_training
from micl.report.record import RunRecord
from micl.structures import PRESENT, Detections, Localization, Photo, Round, TaggedPhotos
from micl.truth import Truth

MARKUP_NAMES = (
    "</script><script>window.broken = 1</script>",
    '"><img src=x onerror="window.broken = 1">',
    "{{ 7 * 7 }} &amp; <!-- ../größe",
    "items",
    "__proto__",
)


def make_dataset(directory, classes, image_count, prefix=""):
    """Image i contains one object of class `i % len(classes)`."""
    path = directory / "image.png"
    Image.linear_gradient("L").resize((80, 60)).save(path)
    labels = torch.arange(image_count) % len(classes)
    images = [Photo(path, f"{prefix}{index}.png", 80, 60, index) for index in range(image_count)]
    box, difficult = torch.tensor([[20.0, 10, 60, 40]]), torch.tensor([False])
    tags = torch.nn.functional.one_hot(labels, len(classes)).to(torch.int8)
    return TaggedPhotos(images, tuple(classes), tags), [
        Truth(box, label[None], difficult) for label in labels
    ]


def jitter_boxes(data, ground_truth, jitter, generator):
    all_detections = []
    for image, objects in zip(data.photos, ground_truth, strict=True):
        boxes = objects.boxes[~objects.difficult]
        sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
        boxes = boxes + jitter * sizes * (torch.rand(boxes.shape, generator=generator) - 0.5)
        boxes = boxes.clamp(min=0).minimum(torch.tensor(image.size * 2))
        scores = torch.rand(len(boxes), generator=generator)
        all_detections.append(Detections(boxes, scores, objects.labels[~objects.difficult]))
    return all_detections


def make_localizations(data, all_detections):
    """Returns saliency and label maps that are nonzero inside the boxes."""
    entries = []
    for image, tags, boxes in zip(data.photos, data.tags, all_detections, strict=True):
        present = (tags == PRESENT).nonzero()[:, 0].tolist()
        labels = torch.zeros(24, 32, dtype=torch.int16)
        saliency = torch.zeros(len(present), 24, 32, dtype=torch.uint8)
        cells = (boxes.boxes * torch.tensor([32 / image.width, 24 / image.height] * 2)).round().int().tolist()
        for (x1, y1, x2, y2), label in zip(cells, boxes.labels.tolist(), strict=True):
            labels[y1:y2, x1:x2] = label + 1
            saliency[present.index(label), y1:y2, x1:x2] = 255
        entries.append(Localization(boxes, labels, saliency))
    return entries


def make_record(data, ground_truth, rounds=2, has_boxes=True):
    generator = torch.Generator().manual_seed(0)
    history = []
    for index in range(rounds):
        detector, segmenter = (
            jitter_boxes(data, ground_truth, 0.9 - 0.1 * index, generator) for _ in range(2)
        )
        selected = [boxes[boxes.scores > 0.5 / (index + 1)] for boxes in detector]
        history.append(
            Round(make_localizations(data, detector), make_localizations(data, segmenter), selected)
        )
    final, detections = (jitter_boxes(data, ground_truth, 0.7, generator) for _ in range(2))
    # Every fifth image's boxes get the next class.
    detections[::5] = [
        replace(entry, labels=(entry.labels + 1) % len(data.classes)) for entry in detections[::5]
    ]
    scored_truth = ground_truth if has_boxes else None
    thresholds = compute_display_thresholds(detections, data)
    metrics = score_detections(detections, scored_truth, data.classes, eleven_point=True, coco=False)
    metrics |= score_training(final, history, data, scored_truth)
    metrics |= {"tags": score_tags(detections, data, thresholds), "seconds": 200, "peak_memory_mb": 1234}
    return RunRecord(
        title="A run",
        backbone="DINOv2-S",
        warnings=["The images are synthetic."],
        metrics=metrics,
        training=data,
        training_ground_truth=scored_truth,
        rounds=history,
        pseudo_labels=final,
        evaluation=data,
        evaluation_ground_truth=scored_truth,
        detections=detections,
        thresholds=thresholds,
        suspects=[(index, int(data.present(index)[0]), index / 10) for index in range(min(3, len(data)))],
    )
