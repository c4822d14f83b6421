"""Small dataset directories for the VOC and YOLO tests."""

from tests.data.image_files import write_images


def write_files(root, image_names, texts):
    """Writes the images, and the text of each relative path in `texts`."""
    write_images(root, image_names)
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
