"""Draws detections on their image."""

import colorsys
from collections.abc import Sequence

from PIL import Image, ImageDraw

from micl.inference.text_rendering import MIN_FONT_SIZE, make_display_names, prefix_class_index, render_text
from micl.ops.boxes import rescale_boxes
from micl.structures import Detections

MIN_SIZE, MAX_SIZE = 320, 1600
"""The bounds of a visualization's long side in pixels: large enough for a caption, and quick to open."""


def draw_detections(
    image: Image.Image, detections: Detections, classes: Sequence[str], max_size: int = MAX_SIZE
) -> Image.Image:
    """Returns a resized copy of `image` with captioned boxes, the highest score on top."""
    long_side = min(max(*image.size, MIN_SIZE), max_size)
    scale = long_side / max(image.size)
    canvas = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    draw, line_width = ImageDraw.Draw(canvas), max(2, round(long_side / 300))
    font_size, names = max(MIN_FONT_SIZE, round(long_side / 45)), make_display_names(tuple(classes))
    detections = detections[detections.scores.argsort(stable=True)]
    boxes = rescale_boxes(detections.boxes, image.size, canvas.size).tolist()
    labels = detections.labels.tolist()
    for box, label in zip(boxes, labels, strict=True):
        draw.rectangle(box, outline=_get_class_color(label), width=line_width)
    for (x, y, _, _), score, label in zip(boxes, detections.scores.tolist(), labels, strict=True):
        caption = f"{names[label]} {score:.2f}"
        mask = render_text(caption, font_size)
        if mask.width + 2 * line_width > canvas.width:
            # The end that is cut off may be all that distinguishes two class names.
            mask = render_text(prefix_class_index(caption, label), font_size)
        width, height = mask.width + 2 * line_width, max(mask.height, font_size) + 2 * line_width
        left = round(max(0, min(x, canvas.width - width)))
        top = round(y - height if y >= height else max(0, min(y, canvas.height - height)))
        draw.rectangle((left, top, left + width, top + height), fill=_get_class_color(label))
        canvas.paste("black", (left + line_width, top + (height - mask.height) // 2), mask)
    return canvas


def _get_class_color(label: int) -> tuple[int, ...]:
    """Returns a light RGB color, on which black text is legible. Golden-ratio steps separate the hues."""
    return tuple(round(255 * value) for value in colorsys.hls_to_rgb((0.13 + 0.618 * label) % 1, 0.68, 1))
