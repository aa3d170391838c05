"""`decode_images`, held to Pillow's pixels."""

import io
import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import mds
from mds.media import images
from tests.support.media import folder_of, image_file, photo


def stored(*files):
    return mds.from_table({"image": list(files)})


def decoded(content, **options):
    return np.asarray(stored(content).decode_images("image", **options).features["image"][0])


def by_pillow(content, mode="RGB"):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert(mode)


def distance(ours, theirs):
    assert ours.shape == np.atleast_3d(theirs).shape
    return np.abs(ours.astype(int) - np.atleast_3d(theirs)).max()


def test_pngsuite(samples):
    lines = map(json.loads, (samples / "index.jsonl").read_text().splitlines())
    expected = {each["file"]: each["expected"] for each in lines if each["file"].startswith("png/")}
    suite = mds.read_folder(samples / "png").decode_images("image", size=(32, 32))
    assert len(suite) == len(expected) == 6
    for path, pixels in zip(suite.column("path"), suite.features["image"], strict=True):
        means = expected[f"png/{path}"]["rgb_8_bit_means"]
        assert pixels.mean(axis=(0, 1)) == pytest.approx(means, abs=0.5)


def test_one_portrait_under_two_orientations(samples):
    portraits = mds.read_folder(samples / "exif")
    assert portraits.column("image.height").tolist() == [1800, 1800]
    first, second = portraits.decode_images("image", size=(90, 60)).features["image"][:]
    assert np.abs(first.astype(int) - second).mean() < 3  # Each has its number drawn on it.
    raw = portraits.decode_images("image", size=60, upright=False)
    assert [np.asarray(row).shape for row in raw.features["image"]] == [(90, 60, 3), (60, 90, 3)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(kind, orientation):
    content = image_file(kind=kind, orientation=orientation)
    upright = by_pillow(content)
    assert images.size_of(content) == (upright.height, upright.width)
    assert distance(decoded(content), upright) == 0
    fitted = ImageOps.fit(upright, (22, 17), Image.Resampling.BILINEAR)
    assert distance(decoded(content, size=(17, 22)), fitted) <= 2


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize(
    ("kind", "own"),
    [
        *(("JPEG", each) for each in ("RGB", "L", "CMYK")),
        *(("PNG", each) for each in ("1", "LA", "P", "RGBA")),
        *(("GIF", "P"), ("BMP", "RGB"), ("TIFF", "CMYK"), ("PPM", "RGB"), ("TGA", "RGB")),
    ],
)
def test_every_mode(kind, own, mode):
    content = image_file(kind=kind, mode=own)
    assert distance(decoded(content, mode=mode), by_pillow(content, mode)) == 0
    fitted = ImageOps.fit(by_pillow(content, mode), (20, 20), Image.Resampling.BILINEAR)
    assert distance(decoded(content, mode=mode, size=(20, 20)), fitted) <= 2


sides = st.integers(1, 300)


@given(sides, sides, sides, sides, st.sampled_from([0, 1, 2]), st.booleans())
def test_the_fast_jpeg_is_within_2_levels_of_pillow(height, width, h, w, subsampling, progressive):
    pixels = np.random.RandomState(0).randint(256, size=(height, width, 3), dtype=np.uint8)
    content = image_file(pixels, "JPEG", subsampling=subsampling, progressive=progressive)
    assert images.has_fast_jpeg()
    for size in (h, w), (1 + h // 8, 1 + w // 8):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(images, "has_fast_jpeg", lambda: False)
            slow = decoded(content, size=size)
        assert distance(decoded(content, size=size), slow) <= 2


def test_a_large_jpeg_that_is_decoded_at_an_eighth_is_cut_at_its_centre():
    content = image_file(photo(801, 1203), "JPEG", quality=95)
    fitted = ImageOps.fit(by_pillow(content), (40, 40), Image.Resampling.BILINEAR)
    assert distance(decoded(content, size=(40, 40)), fitted) <= 6


def test_a_flaw_that_pillow_passes_over():
    content = image_file(kind="JPEG")
    flawed = content[:-2] + b"\1" * 40 + content[-2:]
    assert distance(decoded(flawed, size=(20, 20)), decoded(content, size=(20, 20))) <= 2


def test_ragged_pictures_pad_with_a_mask():
    tall, wide = photo(9, 4), photo(5, 7)
    pictures = stored(image_file(tall), None, image_file(wide)).decode_images("image")
    assert str(pictures.schema["image"].column) == "uint8 [N, *, *, 3]"
    batch = pictures.padded()
    assert batch.features["image"].shape == (3, 9, 7, 3)
    np.testing.assert_array_equal(batch.features["image"][2, :5], wide)
    assert batch.features_masks["image"].sum(axis=(1, 2, 3)).tolist() == [36, 0, 35]
    with pytest.raises(TypeError, match="differ in length"):
        np.asarray(pictures.features["image"][:])


def test_one_number_is_the_shorter_side_and_the_size_fields_follow():
    folder_of({"a.png": image_file(photo(30, 47)), "b.png": image_file(photo(50, 20))})
    pictures = mds.read_folder("folder").decode_images("image", size=10)
    assert [np.asarray(row).shape for row in pictures.features[0]] == [(10, 15, 3), (25, 10, 3)]
    assert pictures.column("image.width").tolist() == [15, 10]


def test_16_bits_are_scaled_or_kept():
    deep = np.array([[0, 255, 256, 0x8000, 0xFFFF]], np.uint16)
    for kind in ("PNG", "TIFF", "PPM"):
        content = image_file(deep, kind)
        assert decoded(content, mode="L").ravel().tolist() == [0, 0, 1, 128, 255]
        assert decoded(content, mode=None).ravel().tolist() == deep[0].tolist()


def test_small_32_bit_integers_do_not_pass_for_a_black_picture():
    content = image_file(np.int32([[0, 1, 100, 255]]), "TIFF")
    with pytest.raises(mds.SchemaError, match=r"row 0.*int32.*pass mode=None"):
        decoded(content)
    assert decoded(content, mode=None).ravel().tolist() == [0, 1, 100, 255]


def test_a_lab_picture_has_a_grey():
    Image.new("LAB", (2, 2), (128, 128, 128)).save(file := io.BytesIO(), "TIFF")
    assert distance(decoded(file.getvalue(), mode="L"), decoded(file.getvalue())[..., 0]) <= 1


def test_floats_are_only_kept():
    content = image_file(np.float32([[0.25, 900]]), "TIFF")
    with pytest.raises(mds.SchemaError, match=r"row 0.*float32.*pass mode=None"):
        decoded(content)
    assert decoded(content, mode=None).ravel().tolist() == [0.25, 900]


def png_row(width, bits, color_type, row):
    """Pillow writes no such depths."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, 1, bits, color_type, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (png_row(4, 2, 0, b"\x1b"), [0, 1, 2, 3]),
        (png_row(2, 4, 0, b"\x1f"), [1, 15]),
        (b"P5 21 1 20\n" + bytes(range(21)), range(21)),
        (b"P5 1024 1 1023\n" + np.arange(1024, dtype=">u2").tobytes(), range(1024)),
        (b"P3 1 1 7\n1 2 7\n", [1, 2, 7]),
    ],
    ids=["2 bits", "4 bits", "to 20", "to 1023", "as text"],
)
def test_the_stored_numbers_are_not_stretched(content, numbers):
    assert decoded(content, mode=None).ravel().tolist() == list(numbers)
    assert decoded(content).max() == 255


def test_the_stored_numbers_of_a_deep_ppm_are_refused():
    with pytest.raises(mds.SchemaError, match=r'row 0.*16 bits.*mode="RGB"'):
        decoded(b"P6 1 1 65535\n\1\2\3\4\5\6", mode=None)


def test_the_stored_numbers_are_never_cut_to_8_bits():
    content = png_row(1, 16, 2, b"\1\2\3\4\5\6")
    with pytest.raises(mds.SchemaError, match=r'row 0.*16 bits.*mode="RGB"'):
        decoded(content, mode=None)
    assert decoded(content).ravel().tolist() == [1, 3, 5]
    mixed = stored(image_file(mode="L"), image_file(np.uint16([[300]])))
    with pytest.raises(mds.SchemaError, match=r"row 1: .*uint16 \[1\].*first picture"):
        mixed.decode_images("image", mode=None).load()


def test_a_palettes_indices_are_scaled_by_nearest_neighbour():
    indices = np.uint8([[0, 0, 200, 200, 9, 9]] * 2)
    (image := Image.fromarray(indices)).putpalette(photo(16, 16).tobytes())
    image.save(file := io.BytesIO(), "PNG")
    assert decoded(file.getvalue(), mode=None, size=1).ravel().tolist() == [0, 200, 9]
    assert decoded(file.getvalue(), mode=None, size=(1, 1)).tolist() == [[[200]]]


def test_a_struct_of_hugging_face_keeps_its_role_and_names_its_path():
    rows = [{"bytes": image_file(), "path": "a.png"}, {"bytes": b"?", "path": "b.png"}]
    pictures = mds.from_table({"mask": rows}, labels="mask.bytes").decode_images("mask")
    assert (list(pictures.labels), pictures.labels["mask"].lengths.tolist()) == (["mask"], [30, 0])
    with pytest.raises(mds.CorruptFileError, match=r"field 'mask', row 1 \(b\.png\): it is not"):
        pictures.load()


def test_a_struct_that_only_names_its_file_is_no_null():
    rows = [{"bytes": image_file(), "path": None}, None, {"bytes": None, "path": "/pets/c.png"}]
    nulls = mds.from_table({"image": rows[:2]}).decode_images("image")
    assert nulls.features["image"].lengths.tolist() == [30, 0]
    with pytest.raises(mds.SchemaError, match=r"'image', row 2 \(/pets/c.png\): .*read_folder"):
        mds.from_table({"image": rows}).decode_images("image", size=(2, 2))


def test_size_fields_that_are_out_of_date():
    pictures = mds.read_folder(folder_of({"a.png": image_file()}))
    changed = pictures.replace(features={"image": [image_file(photo(3, 4))]})
    with pytest.raises(mds.SchemaError, match=r"height is 3, but 'image\.height' says 30; remove"):
        changed.decode_images("image").load()
    changed = changed.replace(features={"image.height": None})
    assert changed.decode_images("image").features["image"].lengths.tolist() == [3]


def test_too_many_pixels_are_refused_before_they_are_made(monkeypatch):
    with pytest.raises(mds.LimitError, match="would get 9,000,000 x 3,000 pixels"):
        decoded(image_file(photo(1, 3000)), size=3000)
    monkeypatch.setattr(images, "MOST_PIXELS", 1199)
    with pytest.raises(mds.LimitError, match="row 0: it has 40 x 30 pixels"):
        decoded(image_file(), size=(2, 2))


@pytest.mark.parametrize("size", [0, (1,), (1, 2, 3), (2, 0), 1.5, "ab", (10**6, 10**6)])
def test_a_bad_size(size):
    with pytest.raises(mds.SchemaError, match="size must be"):
        stored(image_file()).decode_images("image", size=size)


@pytest.mark.parametrize(("module", "extra"), [("PIL", "images"), ("soundfile", "audio")])
def test_a_missing_extra_names_its_install_line(module, extra):
    folder_of({"a.png": b"?", "a.wav": b"?"})
    for call in 'mds.read_folder("folder")', f'mds.from_table({{"a": [b""]}}).decode_{extra}("a")':
        hide = f"""
class Hidden:
    def find_spec(name, *_):
        if name == {module!r}: raise ModuleNotFoundError(name=name)
import sys; sys.path = {sys.path!r}; sys.meta_path.insert(0, Hidden); import mds; {call}"""
        ended = subprocess.run([sys.executable, "-c", hide], capture_output=True, text=True)
        assert ended.stderr.endswith(f'pip install ".[{extra}]"\n')
