"""The demo dataset: cutouts of scikit-image's sample images, pasted on low-contrast backgrounds.

The astronaut is NASA's, the cat Stefan van der Walt's, the cup Rachel Michetti's, and the motorbike comes
from the Middlebury 2014 stereo set of Scharstein and others.
"""

from importlib.resources import as_file, files
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from micl.data.formats.voc_xml import format_annotation
from micl.data.images import open_image
from micl.utils.files import atomic_write, write_text

Box = tuple[int, int, int, int]

# fmt: off
OUTLINES = {
    "astronaut": ("astronaut.png", [
        154, 68, 171, 25, 222, 14, 279, 25, 302, 74, 279, 131, 260, 177, 305, 222, 351, 274, 362, 342, 308,
        376, 283, 456, 279, 510, 23, 510, 21, 342, 51, 256, 112, 205, 131, 162, 180, 146, 157, 108,
    ]),
    "cat": ("chelsea.png", [
        35, 0, 400, 0, 383, 57, 362, 80, 360, 160, 326, 245, 275, 294, 184, 291, 81, 245, 30, 148,
    ]),
    "cup": ("coffee.png", [
        177, 75, 211, 33, 285, 17, 365, 36, 401, 79, 422, 70, 420, 109, 462, 158, 480, 233, 456, 312, 382,
        372, 279, 390, 171, 369, 100, 307, 75, 215, 103, 130,
    ]),
    "motorbike": ("motorcycle_left.png", [
        93, 203, 139, 197, 142, 160, 239, 163, 348, 189, 359, 163, 416, 117, 467, 125, 507, 78, 536, 123,
        567, 146, 553, 203, 576, 266, 638, 288, 682, 363, 678, 420, 633, 450, 559, 420, 515, 351, 502, 271,
        479, 249, 470, 357, 388, 394, 274, 368, 234, 399, 171, 394, 123, 340, 123, 271, 148, 245, 103, 246,
    ]),
}
# fmt: on
TEXTURES = ("brick.png", "grass.png", "gravel.png")
SIZES = ((400, 300), (400, 300), (360, 300), (300, 400))
OBJECT_COUNTS = (1, 2, 1, 1, 2, 1, 2, 0)


def compose_scenes(directory: Path, seed: int = 0, trainval: int = 120, test: int = 40) -> None:
    """Writes `trainval` and `test` images in VOC layout, which `VOC(root=directory)` reads."""
    cutouts = {name: _make_cutout(*outline) for name, outline in OUTLINES.items()}
    textures = [_load_sample_image(name).convert("L") for name in TEXTURES]
    names, rng = list(cutouts), np.random.default_rng(seed)
    for split, numbers in (("trainval", range(trainval)), ("test", range(trainval, trainval + test))):
        class_cursor = 0
        for number in numbers:
            # Classes are assigned round-robin, so that even a small dataset has all of them.
            object_count = OBJECT_COUNTS[number % len(OBJECT_COUNTS)]
            first = class_cursor % len(names)
            second = (first + rng.integers(1, len(names))) % len(names)
            class_names = [names[first], names[second]][:object_count]
            class_cursor += object_count > 0
            scene = _make_background(textures, rng)
            boxes = _paste_cutouts(scene, [cutouts[name] for name in class_names], rng)
            with atomic_write(directory / "JPEGImages" / f"{number:06}.jpg") as temporary_path:
                scene.save(temporary_path, quality=92)
            text = format_annotation(f"{number:06}.jpg", scene.size, class_names, boxes)
            write_text(directory / "Annotations" / f"{number:06}.xml", text)
        write_text(directory / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{n:06}\n" for n in numbers))


def _load_sample_image(name: str) -> Image.Image:
    # Reading the file itself avoids the download that `skimage.data` falls back on.
    with as_file(files("skimage") / "data" / name) as path:
        return open_image(path)


def _make_cutout(name: str, outline: list[int]) -> Image.Image:
    image = _load_sample_image(name)
    mask = Image.new("L", image.size)
    ImageDraw.Draw(mask).polygon(outline, fill=255)
    image.putalpha(mask)
    return image.crop(mask.getbbox())


def _make_background(textures: list[Image.Image], rng: np.random.Generator) -> Image.Image:
    width, height = SIZES[rng.integers(len(SIZES))]
    colors = rng.uniform(90, 190, 3) + rng.uniform(-30, 30, (2, 2, 3))
    gradient = Image.fromarray(colors.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)
    texture = textures[rng.integers(len(textures))]
    left, top = int(rng.integers(texture.width - width)), int(rng.integers(texture.height - height))
    patch = texture.crop((left, top, left + width, top + height)).convert("RGB")
    return Image.blend(gradient, patch, rng.uniform(0.1, 0.4))


def _paste_cutouts(scene: Image.Image, cutouts: list[Image.Image], rng: np.random.Generator) -> list[Box]:
    """Pastes each cutout into its own strip of `scene`, so that none is occluded. Returns their boxes."""
    boxes, is_landscape = [], scene.width > scene.height
    for cutout, strip in zip(cutouts, rng.permutation(len(cutouts)).tolist(), strict=True):
        width = scene.width // len(cutouts) if is_landscape else scene.width
        height = scene.height if is_landscape else scene.height // len(cutouts)
        scale = rng.uniform(0.45, 0.8) if len(cutouts) == 1 else rng.uniform(0.7, 0.95)
        instance = cutout.rotate(rng.uniform(-12, 12), Image.Resampling.BILINEAR, expand=True)
        instance = ImageOps.contain(
            instance.crop(instance.getbbox()), (round(width * scale), round(height * scale))
        )
        instance = ImageOps.mirror(instance) if rng.random() < 0.5 else instance
        instance = ImageEnhance.Brightness(instance).enhance(rng.uniform(0.85, 1.15))
        left = int(rng.integers(width - instance.width + 1)) + (strip * width if is_landscape else 0)
        top = int(rng.integers(height - instance.height + 1)) + (0 if is_landscape else strip * height)
        scene.paste(instance, (left, top), instance)
        boxes.append((left, top, left + instance.width, top + instance.height))
    return boxes
