"""A picture is read as viewers show it."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from rasterio.windows import Window

from rsdet.imagery.scene import Scene


def save(path, orientation, mode="RGB"):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.random.default_rng(0).integers(0, 256, (15, 75, 3), np.uint8)).resize((600, 150))
    stored.convert(mode).save(path, exif=exif, **({"subsampling": 0} if path.suffix == ".jpg" else {}))
    return path


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("ending", "mode"), [("jpg", "RGB"), ("png", "P"), ("webp", "RGB"), ("tif", "RGB")])
def test_exif_orientation_is_applied_as_pillow_applies_it(tmp_path, orientation, ending, mode):
    path = save(tmp_path / f"a & b.{ending}", orientation, mode)
    with Image.open(path) as stored:
        shown = np.array(ImageOps.exif_transpose(stored).convert("RGB")).astype(int)
    with Scene(str(path)) as scene:
        assert (scene.height, scene.width, scene.ground.method) == (*shown.shape[:2], "pixels")
        assert np.abs(scene.read_rgb(Window(20, 30, 120, 100), 100, 120) - shown[30:130, 20:140]).max() <= 3


def test_a_world_file_places_the_stored_pixels_as_in_a_gis(tmp_path):
    (tmp_path / "a.jgw").write_text("0.5\n0\n0\n-0.5\n100\n200\n")
    with Scene(str(save(tmp_path / "a.jpg", 6))) as scene:
        assert (scene.width, scene.height) == (600, 150)
