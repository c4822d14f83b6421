import base64
import struct

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps

from micl.data.images import is_plain_jpeg, open_image, to_pil_image
from micl.data.listing import check_images, find_images, photo_names
from micl.errors import InputError
from tests.data.image_files import truncate_file, write_images

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
GRADIENT = np.tile(np.linspace(0, 1, 512), (8, 1))
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# pi-heif has no encoder. pillow-heif wrote this from a blue 96 x 64 image with a red top-left quarter, and
# orientation 6, which it stores both in the container and in EXIF, as phones do.
ROTATED_HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAaFtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAA"
    "ADRpbG9jAAAAAERAAAIAAQAAAAABxQABAAAAAAAAAJ8AAgAAAAACZAABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAA"
    "AAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAAA4GlwcnAAAADAaXBjbwAAAHhodmNDAQNwAAAA"
    "kAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAAAwAAAwAeoDCBBZbq"
    "SSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABgAAAAQAAAABBw"
    "aXhpAAAAAAMICAgAAAAJaXJvdAMAAAAYaXBtYQAAAAAAAAABAAEFgQIDBIUAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAMtt"
    "ZGF0AAAAmygBrwng40ibUR///ei+//9uY9D/WtWB5k8//vGaK/w87j/2S02Ey4fJZOV/OjuvTe0nzRSwog/J8Q6wmjufKTh5V2kn"
    "c1aPLM2m9Z3kreVIqdWJ2HL1t7GsOSpZSH//taRAf2u69/9MDl0te1iqfAGOHU5M20vfDwWgjSjd2AM3puvZxf1KNaKPT4L0qwKm"
    "UtPjN95kn2v/afSYAAAABkV4aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


def make_swapped_profile():
    """Returns sRGB with its red and blue primaries exchanged, so that the correct conversion is known."""
    return SRGB_PROFILE.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")


def make_linear_gray_profile():
    curve = b"curv" + struct.pack(">IIHH", 0, 1, 256, 0)
    body = struct.pack(">I4sII", 1, b"kTRC", 144, len(curve)) + curve
    return struct.pack(">I", 128 + len(body)) + SRGB_PROFILE[4:128].replace(b"RGB ", b"GRAY") + body


def write_samples(path, pixels):
    if path.name == "planar.tif":
        tifffile.imwrite(path, np.moveaxis(pixels, -1, 0), photometric="rgb", planarconfig="separate")
    elif path.suffix == ".tif":
        tifffile.imwrite(path, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")
    else:  # OpenCV compresses .tiff files with LZW.
        assert cv2.imwrite(str(path), pixels[..., ::-1] if pixels.ndim == 3 else pixels)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_as_by_pillow(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(PIXELS).save(path, exif=exif)
    with path.open("rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file))
    assert expected.size == ((6, 10) if orientation >= 5 else (10, 6))
    assert find_images(path)[0][0].size == expected.size
    with Image.open(path) as opened:
        for upright in (open_image(path), to_pil_image(opened), to_pil_image(open_image(path))):
            assert np.array_equal(upright, expected)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_deep_color_tiff_is_rotated_once(tmp_path, dtype):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PIXELS.astype(dtype), photometric="rgb", extratags=[(274, "H", 1, 6)])
    assert find_images(path)[0][0].size == (6, 10)
    assert np.array_equal(open_image(path), np.rot90(PIXELS, -1))


def test_heic_is_decoded_and_rotated_once(tmp_path):
    (path := tmp_path / "IMG_0001.HEIC").write_bytes(ROTATED_HEIC)
    assert find_images(tmp_path)[0][0].size == (64, 96)
    with Image.open(path) as opened:
        for image in (open_image(path), to_pil_image(opened)):
            assert image.size == (64, 96)
            assert image.getpixel((48, 24)) == pytest.approx((255, 0, 0), abs=8)
            assert image.getpixel((16, 24)) == pytest.approx((0, 0, 255), abs=8)
    path.write_bytes(ROTATED_HEIC[:-120])
    with pytest.raises(InputError, match="IMG_0001"):
        open_image(path)


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (8, 8), 90), "a.JPG", (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "a.png", (255, 255, 255)),
        (Image.new("RGB", (8, 8), (0, 102, 204)).convert("P"), "a.png", (0, 102, 204)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 128)), "a.png", (127, 127, 127)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "a.jpeg", (255, 0, 0)),
        (Image.new("I;16", (8, 8), 257 * 90), "a.png", (90, 90, 90)),
        (Image.new("I;16B", (8, 8), 257 * 90), "a.tiff", (90, 90, 90)),
        (Image.new("RGB", (8, 8), (0, 102, 204)), "a.webp", (0, 102, 204)),
    ],
)
def test_every_mode_is_converted_to_rgb(tmp_path, image, name, expected):
    image.save(tmp_path / name)
    (image_info,), _ = find_images(tmp_path)
    assert open_image(image_info.path).getpixel((4, 4)) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("name", "dtype", "low", "high"),
    [
        ("a.png", np.uint16, 0, 1023),
        ("a.png", np.uint16, 0, 4095),
        ("a.png", np.uint16, 0, 65535),
        ("a.tif", np.uint16, 7800, 8200),
        ("a.tiff", np.uint16, 7800, 8200),
        ("a.tif", np.int16, -1000, 400),
        ("a.tif", np.int32, 2**30, 2**30 + 600),
        ("a.tif", np.float32, 0, 1),
        ("a.tif", np.float32, 0, 255),
        ("a.tif", np.float32, 20.5, 23.5),
        ("a.tif", np.float32, 0, 1e-6),
        ("a.tif", np.float64, 0, 4095),
    ],
)
def test_deep_gradient_spans_black_to_white(tmp_path, name, dtype, low, high, channel_count):
    samples = (low + (high - low) * np.dstack([GRADIENT] * channel_count).squeeze()).astype(dtype)
    for source in (write_samples(tmp_path / name, samples), samples):
        assert np.abs(np.asarray(to_pil_image(source)) - 255 * GRADIENT[..., None]).max() < 2


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS // 8 + 20], ids=["bright", "dark"])
@pytest.mark.parametrize(
    ("name", "factor"),
    [
        *((name, np.uint16(1)) for name in ("a.png", "a.tif", "a.tiff", "planar.tif", "a.ppm")),
        *(("a.png", np.uint16(factor)) for factor in (256, 257)),
        *((name, np.float32(1 / 255)) for name in ("a.tif", "planar.tif")),
    ],
)
def test_8_bit_image_in_a_wider_dtype_decodes_to_its_original_values(tmp_path, name, factor, pixels):
    path = write_samples(tmp_path / name, pixels.astype(factor.dtype) * factor)
    assert np.array_equal(open_image(path), pixels)


def test_deep_alpha_channel_does_not_affect_the_color_scale(tmp_path):
    samples = np.dstack([PIXELS[..., ::-1], np.full((6, 10), 65535)]).astype(np.uint16)
    samples[0, 0, 3] = 0
    cv2.imwrite(str(tmp_path / "a.png"), samples)
    decoded = np.asarray(open_image(tmp_path / "a.png"))
    assert np.array_equal(decoded[1:], PIXELS[1:]) and (decoded[0, 0] == 255).all()


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize(("band", "expected"), [("unspecified", PIXELS), ("unassalpha", PIXELS * 0 + 255)])
def test_fourth_tiff_band_is_alpha_only_if_marked(tmp_path, dtype, band, expected):
    samples = np.dstack([PIXELS, np.zeros((6, 10))]).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb", extrasamples=[band])
    assert np.array_equal(open_image(tmp_path / "a.tif"), expected)


@pytest.mark.parametrize("outlier", [0, 65535, np.nan, np.inf])
def test_dead_pixel_does_not_flatten_a_narrow_range(outlier):
    samples = 7800 + 400 * GRADIENT
    samples[0, 0] = outlier
    assert len(np.unique(to_pil_image(samples))) > 250


def test_resized_float_image_keeps_its_contrast():
    pixels = 0.2 + 0.3 * GRADIENT
    assert np.array_equal(np.asarray(to_pil_image(pixels))[..., 0], (255 * pixels).round())


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.jpg"), ("RGB", "a.tif"), ("RGB", "a.webp"), ("RGBA", "a.png"), ("P", "a.png")],
)
def test_embedded_profile_is_applied_once(tmp_path, mode, name):
    Image.new("RGB", (8, 8), (204, 102, 0)).convert(mode).save(
        tmp_path / name, icc_profile=make_swapped_profile()
    )
    for image in (open_image(tmp_path / name), to_pil_image(open_image(tmp_path / name))):
        assert image.getpixel((4, 4)) == pytest.approx((0, 102, 204), abs=4)


def test_gray_profile_is_applied(tmp_path):
    Image.new("L", (8, 8), 55).save(tmp_path / "a.png", icc_profile=make_linear_gray_profile())
    # The sRGB transfer function maps a linear 55 / 255 to 128 / 255.
    assert open_image(tmp_path / "a.png").getpixel((4, 4)) == pytest.approx((128, 128, 128), abs=2)


@pytest.mark.parametrize(
    ("profile", "is_ignored"),
    [
        (None, True),
        (SRGB_PROFILE, True),
        (SRGB_PROFILE[:200], True),
        (make_linear_gray_profile(), True),
        (make_swapped_profile(), False),
    ],
    ids=["none", "srgb", "truncated", "gray", "swapped"],
)
def test_jpeg_is_plain_only_if_its_profile_changes_no_pixel(tmp_path, profile, is_ignored):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.jpg", icc_profile=profile)
    with Image.open(path) as stored:
        assert is_plain_jpeg(path) == np.array_equal(open_image(path), stored) == is_ignored


@pytest.mark.parametrize(
    "source",
    [
        PIXELS,
        PIXELS / 255,
        PIXELS * 1.0,
        PIXELS.astype(int),
        torch.from_numpy(PIXELS).permute(2, 0, 1),
        torch.from_numpy(PIXELS).permute(2, 0, 1).int() * 257,
        torch.from_numpy(PIXELS).permute(2, 0, 1) / 255,
        (torch.from_numpy(PIXELS).permute(2, 0, 1) / 255).half(),
    ],
)
def test_arrays_and_tensors_give_the_same_image(source):
    assert np.array_equal(to_pil_image(source), PIXELS)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.from_numpy(PIXELS), "not an image"),
        ((PIXELS / 255 - 0.45) / 0.22, "normalization"),
        (PIXELS.astype(complex), "dtype complex128"),
        (7, "not int"),
    ],
)
def test_non_image_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        to_pil_image(source)


def test_all_truncated_images_are_named(tmp_path):
    write_images(tmp_path, ["a.jpg", "b.jpg", "c.png"])
    write_samples(tmp_path / "d.png", PIXELS.astype(np.uint16))
    for name in ("b.jpg", "c.png", "d.png"):
        truncate_file(tmp_path / name)
    with pytest.raises(InputError, match=r"(?s)3 images.*b\.jpg.*c\.png.*d\.png"):
        check_images(find_images(tmp_path)[0])


@pytest.mark.parametrize("content", [b"", b"II*\0", b"<html>Not found</html>"])
def test_corrupt_tiff_is_named(tmp_path, content):
    (tmp_path / "a.tif").write_bytes(content)
    assert "a.tif" in find_images(tmp_path)[1][0]


@pytest.mark.parametrize("size", [9000, 50000])
def test_image_over_the_pixel_limit_is_refused_from_its_header(tmp_path, size):
    (tmp_path / "a.ppm").write_bytes(f"P6 {size} {size} 255 ".encode())
    assert "limit of 80,000,000 pixels" in find_images(tmp_path)[1][0]


def test_large_jpeg_is_decoded_at_a_reduced_but_sufficient_scale(tmp_path):
    Image.new("RGB", (4000, 3000)).save(tmp_path / "a.jpg")
    assert open_image(tmp_path / "a.jpg", min_size=448).size == (2000, 1500)


def test_symbolic_links_are_followed_without_cycles(tmp_path):
    write_images(tmp_path, ["images/a.jpg", "images/._a.jpg", "other/b.jpg"])
    (tmp_path / "images/linked").symlink_to(tmp_path / "other")
    (tmp_path / "other/back").symlink_to(tmp_path / "images")
    assert photo_names(tmp_path / "images") == ["a.jpg", "linked/b.jpg"]
