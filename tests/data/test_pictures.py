"""Pictures as cameras and editors save them, and the recipes that make them a model's input."""

import struct
import zlib

import numpy as np
import pytest
import transformers
from PIL import Image

from matloom import MatloomError
from matloom.data.description import Description
from matloom.data.picture_recipe import PictureRecipe
from matloom.data.samples import read_input
from matloom.export.sources.picture_processors import recipe_of

AS_THEY_ARE = PictureRecipe((6, 8), (0, 0, 0), (1 / 255,) * 3, (6, 8), layout="channels last")
COLOUR = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def read(path):
    return np.rint(read_input(path, Description(pictures=AS_THEY_ARE)).parts[0])


def in_colour(grey):
    return np.repeat(grey[..., None], 3, -1)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def with_alpha(pixels):
    """The upper half is transparent."""
    alpha = np.repeat(np.uint8([0, 255]), 24).reshape(6, 8)
    return Image.fromarray(np.dstack([pixels, alpha]))


def on_white(pixels):
    return np.concatenate([np.full((3, 8, 3), 255), pixels[3:]])


PALETTE = Image.fromarray(COLOUR).quantize(256)
CASES = {
    "colour": (Image.fromarray(COLOUR), {}, COLOUR),
    "grey": (Image.fromarray(GREY), {}, in_colour(GREY)),
    "one bit": (Image.fromarray(GREY > 127), {}, in_colour(255 * (GREY > 127))),
    "16 bits": (Image.fromarray(GREY.astype(np.uint16) * 257), {}, in_colour(GREY)),
    "palette": (PALETTE, {}, COLOUR),
    "clear palette": (PALETTE, {"transparency": bytes(256)}, np.full((6, 8, 3), 255)),
    "alpha": (with_alpha(COLOUR), {}, on_white(COLOUR)),
    "grey and alpha": (with_alpha(GREY), {}, on_white(in_colour(GREY))),
    "turned": (Image.fromarray(np.rot90(COLOUR)), turned(6), COLOUR),
    "mirrored": (Image.fromarray(COLOUR[:, ::-1]), turned(2), COLOUR),
}


@pytest.mark.parametrize("name", CASES)
def test_a_png_is_what_a_viewer_shows(name, tmp_path):
    picture, options, shown = CASES[name]
    picture.save(tmp_path / "a.PNG", **options)
    np.testing.assert_array_equal(read(tmp_path / "a.PNG"), [shown])


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_turned_jpeg_is_upright(mode, tmp_path):
    stored = Image.fromarray(np.rot90(COLOUR, -1)).convert(mode)
    stored.save(tmp_path / "a.jpg", quality=100, subsampling=0, **turned(8))
    np.testing.assert_allclose(read(tmp_path / "a.jpg"), [COLOUR], atol=4)


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.TIFF", "a.ppm", "a.jp2", "download"])
def test_the_other_formats_are_read(name, tmp_path):
    PALETTE.convert("RGB").save(tmp_path / name, None if "." in name else "PNG")
    np.testing.assert_array_equal(read(tmp_path / name), [COLOUR])


@pytest.mark.parametrize("name", ["a.jfif", "a.avif"])
def test_the_other_lossy_formats_are_read_in_a_folder(name, tmp_path):
    Image.new("RGB", (8, 6), (200, 100, 50)).save(tmp_path / name)
    np.testing.assert_allclose(read(tmp_path), np.full((1, 6, 8, 3), (200, 100, 50)), atol=4)


@pytest.mark.parametrize("case", ["16 bits", "turned", "alpha"])
def test_a_tiff_is_what_a_viewer_shows(case, tmp_path):
    picture, options, shown = CASES[case]
    picture.save(tmp_path / "a.tif", **options)
    np.testing.assert_array_equal(read(tmp_path / "a.tif"), [shown])


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.png"])
def test_no_frame_or_page_is_lost(name, tmp_path):
    first, second = Image.fromarray(GREY), Image.fromarray(255 - GREY)
    first.save(tmp_path / name, save_all=True, append_images=[second])
    with pytest.raises(MatloomError, match="several frames or pages"):
        read(tmp_path / name)


def test_a_picture_that_cannot_be_read_is_not_skipped(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    (tmp_path / "b.HEIC").write_bytes(b"ftypheic")
    with pytest.raises(MatloomError, match=r"b\.HEIC is a picture of a kind that is not read"):
        read(tmp_path)
    Image.fromarray(GREY / np.float32(255)).save(tmp_path / "c.tif")
    with pytest.raises(MatloomError, match="which value is white"):
        read(tmp_path / "c.tif")


def test_a_folder_is_read_in_order_and_its_strays_are_named(tmp_path):
    for name, level in {"b.png": 2, "a.bmp": 1, "c.jpg": 3}.items():
        Image.new("L", (20, 9), level).save(tmp_path / name)
    for stray in ("notes.txt", "._a.jpg"):
        (tmp_path / stray).write_text("x")
    with pytest.warns(UserWarning, match=r"skipped notes\.txt,"):
        assert read(tmp_path).mean((1, 2, 3)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.tif"])
def test_a_damaged_picture_is_named(name, tmp_path):
    Image.fromarray(np.tile(COLOUR, (9, 9, 1))).save(path := tmp_path / name)
    whole = path.read_bytes()
    for content in (whole[: len(whole) * 3 // 4], whole[:30], b"<html>", b""):
        path.write_bytes(content)
        with pytest.raises(MatloomError, match=name):
            read(tmp_path)


@pytest.mark.parametrize("size", [(10_000, 10_000), (60_000, 60_000)])
def test_a_huge_picture_is_refused_by_its_header(size, tmp_path):
    Image.fromarray(GREY).save(path := tmp_path / "a.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", *size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(MatloomError, match=r"a\.png has over 80 million pixels"):
        read(path)


def test_a_model_without_a_recipe_says_how_to_give_one(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    with pytest.raises(MatloomError, match="--picture-size"):
        read_input(tmp_path, Description())


@pytest.mark.parametrize("family", ["ConvNext", "ViT", "CLIP", "DeiT", "MobileViT", "Levit", "Bit"])
def test_a_recipe_is_within_one_grey_level_of_its_processor(family):
    options = {"size": {"shortest_edge": 224}} if family == "ConvNext" else {}
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**options)
    stored = Description(pictures=recipe_of(processor)).to_metadata()
    recipe = Description.from_metadata(stored).pictures
    random = np.random.default_rng(1)
    for size in random.integers(20, 700, (4, 2)):
        picture = Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8))
        wanted = processor(picture, return_tensors="np").pixel_values[0]
        np.testing.assert_allclose(recipe(picture), wanted, atol=1 / 255 / max(recipe.deviation))


def test_detr_keeps_the_shape_of_each_picture():
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 30, "longest_edge": 50})
    stored = Description(pictures=recipe_of(processor)).to_metadata()
    recipe, random = Description.from_metadata(stored).pictures, np.random.default_rng(1)
    for size in [(30, 45), (30, 30), (50, 18), *random.integers(8, 130, (30, 2))]:
        picture = Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8))
        found, wanted = (
            recipe.inputs(recipe(picture)[None]),
            processor(picture, return_tensors="np"),
        )
        assert found.keys() == wanted.keys()
        for name in found:
            np.testing.assert_allclose(found[name], wanted[name], atol=1e-5, strict=True)


def test_a_processor_that_no_recipe_equals_gets_none():
    assert recipe_of(transformers.DonutImageProcessorPil(size={"height": 64, "width": 48})) is None


def test_a_grey_tiff_file_on_its_side_is_turned_upright(tmp_path):
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.tif", tiffinfo={274: 6})
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[0], in_colour(GREY))


def test_a_deep_tiff_file_may_have_white_as_zero(tmp_path):
    Image.fromarray(np.uint16(255 - GREY) * 257).save(tmp_path / "a.tif", tiffinfo={262: 0})
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[0], in_colour(GREY))
