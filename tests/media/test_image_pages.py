"""A TIFF of several pages is imported whole, and never decoded as its first alone."""

import io

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

import mds
from mds.cli import main


def pictures(kind):
    first, second = (Image.new("RGB", (4, 4), color) for color in ("white", "black"))
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=[second])
    return file.getvalue()


def tiff(*subfile_types):
    """The first page is white, and the others are black."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for page, subfile_type in enumerate(subfile_types):
            image = Image.new("RGB", (4, 4), "black" if page else "white")
            image.save(writer, "TIFF", tiffinfo={254: subfile_type})
            writer.newFrame()
    return file.getvalue()


SEVERAL = {
    "TIFF": pictures("TIFF"),
    "a page after a thumbnail": tiff(0, 1, 0),
}


@pytest.mark.parametrize("options", [{}, {"size": (2, 2)}, {"mode": None}], ids=str)
@pytest.mark.parametrize("kind", SEVERAL)
def test_several_pictures_are_refused(tmp_path, kind, options):
    (tmp_path / "stack.tif").write_bytes(SEVERAL[kind])
    files = mds.read_folder(tmp_path)
    assert files.column("image").tolist() == [SEVERAL[kind]]
    with pytest.raises(mds.SchemaError, match=r"stack\.tif.*several pages; save each"):
        files.decode_images("image", **options).load()


@pytest.mark.parametrize("kind", ["MPO", "GIF", "PNG", "TIFF"])
def test_previews_masks_and_later_frames_are_no_pages(kind):
    content = tiff(0, 1, 4) if kind == "TIFF" else pictures(kind)
    decoded = mds.from_table({"image": [content]}).decode_images("image", size=(4, 4))
    assert np.all(decoded.features["image"][0] == 255)


def test_a_feed_can_train_past_a_stack():
    files = mds.from_table({"image": [tiff(0), SEVERAL["TIFF"]]})
    feed = mds.Feed(files.decode_images("image", size=(4, 4)), 2, on_damage="mask")
    with pytest.warns(mds.MdsWarning):
        batch = next(iter(feed))
    assert sorted(batch.features["image"].max(axis=(1, 2, 3))) == [0, 255]


def test_a_report_shows_the_first_page(tmp_path):
    mds.from_table({"image": [SEVERAL["TIFF"]]}).save(path := tmp_path / "a.mds")
    assert main(["report", str(path), "-o", str(page := tmp_path / "a.html")]) == 0
    assert 'class="photo"' in page.read_text("utf-8")
