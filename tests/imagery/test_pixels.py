"""What the model is shown, for each kind of raster."""

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from helpers import UTM, BlobDetector, detections, planted, write_raster
from pictures import assert_close, picture, town
from rasterio.vrt import WarpedVRT
from rasterio.windows import Window
from scipy.stats import spearmanr

import rsdet
from rsdet.errors import RasterError, SettingsError
from rsdet.imagery.scene import Scene

RGB = town(120, 160)
GAP = np.s_[:, :50]


def test_band_orders(tmp_path):
    nir = RGB[:1, ::-1] // 2
    bgr = write_raster(tmp_path / "bgr.tif", RGB[::-1], colorinterp=["blue", "green", "red"])
    named = write_raster(tmp_path / "named.tif", RGB[::-1])
    with rasterio.open(named, "r+") as raster:
        raster.descriptions = ("Blue", "Green", "Red")
    eight = write_raster(tmp_path / "eight.tif", np.concatenate([nir, RGB[2:], RGB[1:2], nir, RGB[:1], nir, nir, nir]))
    # GDAL tags this near infrared, zeros and all, as alpha.
    four = write_raster(tmp_path / "four.tif", np.concatenate([RGB, nir]))
    for path in (bgr, named, eight, four):
        assert_close(picture(path), RGB, 0)
    assert_close(picture(four, bands=(4, 1, 2)), np.concatenate([nir, RGB[:2]]), 0)
    assert_close(picture(write_raster(tmp_path / "pan.tif", RGB[:1])), RGB[[0, 0, 0]], 0)
    with Scene(str(eight)) as scene:
        assert "5,3,2" in str(scene.bands) and "a guess" in str(scene.bands)
    with pytest.raises(SettingsError, match="bands 1 to 4"):
        picture(four, bands=(5, 3, 2))


def test_palette(tmp_path):
    path = write_raster(tmp_path / "palette.tif", RGB[:1])
    with rasterio.open(path, "r+") as raster:
        raster.write_colormap(1, {value: (value, 255 - value, 7, 255) for value in range(256)})
    assert_close(picture(path), np.array([RGB[0], 255 - RGB[0], np.full_like(RGB[0], 7)]), 0)


@pytest.mark.parametrize(
    "kind", ["white", "huge", "lowest float", "nan", "alpha", "mask", "undeclared zero", "undeclared -9999"]
)
def test_gaps_are_black_and_leave_the_stretch_alone(tmp_path, kind):
    values, gap, profile = {
        "white": (RGB.copy(), 255, {"nodata": 255}),
        "huge": (RGB.astype(np.uint16) * 4, 65535, {"nodata": 65535}),
        "lowest float": (RGB.astype(np.float32), np.finfo("f").min, {"nodata": float(np.finfo("f").min)}),
        "nan": (RGB.astype(np.float32), np.nan, {}),
        "undeclared -9999": ((RGB / 255).astype(np.float32), -9999, {}),
        "undeclared zero": (RGB.astype(np.uint16) + 900, 0, {}),
    }.get(kind, (RGB.astype(np.uint16), 9999, {}))
    values[:, *GAP] = gap
    valid = np.full(RGB.shape[1:], 255, np.uint8)
    valid[GAP] = 0
    if kind == "alpha":
        values, profile = np.concatenate([values, valid[None]]), {"photometric": "RGB", "alpha": "YES"}
    path = write_raster(tmp_path / "a.tif", values, **profile)
    if kind == "mask":
        with rasterio.open(path, "r+") as raster:
            raster.write_mask(valid)
    assert_close(picture(path), RGB * (valid > 0), 4)
    assert not picture(path)[:, *GAP].any()


def test_a_white_roof_is_not_a_gap_where_nodata_is_white(tmp_path):
    values = RGB.copy()
    values[:, 40:50, 60:85] = 255
    assert_close(picture(write_raster(tmp_path / "a.tif", values, nodata=255)), values, 0)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_blank_tiles_are_not_decoded_and_a_lone_patch_is_found(tmp_path, monkeypatch, sparse, interleave):
    path, decoded = tmp_path / "sparse.tif", []
    layout = {"tiled": True, "compress": "deflate", "sparse_ok": sparse, "interleave": interleave}
    with rasterio.open(path, "w", "GTiff", 9000, 9000, 3, dtype="uint16", **layout, **UTM) as out:
        out.write(planted(90, 90, [(45, 45, 40, 12, 1)]).astype(np.uint16) * 9, window=Window(7000, 3000, 90, 90))
    original = Scene._read
    monkeypatch.setattr(Scene, "_read", lambda *given: decoded.append(given[1]) or original(*given))
    layer = rsdet.detect(path, model=BlobDetector())
    assert layer.geometry.centroid.distance(shapely.Point(UTM["transform"] @ (7045, 3045))).tolist() == pytest.approx(
        [0], abs=0.05
    )
    assert sum(window.width * window.height for window in decoded) < 9000**2 / 8


@pytest.mark.parametrize(
    ("driver", "ending", "options"),
    [
        ("COG", "tif", {}),
        ("JP2OpenJPEG", "jp2", {"quality": 100}),
        ("PNG", "png", {}),
        ("JPEG", "jpg", {}),
        ("VRT", "vrt", {}),
    ],
)
def test_file_formats(tmp_path, driver, ending, options):
    source = write_raster(tmp_path / "source.tif", planted(300, 1500, [(1230, 105, 60, 20, 0)]), **UTM)
    rasterio.shutil.copy(source, tmp_path / f"copy.{ending}", driver, **options)
    (found,) = rsdet.detect(tmp_path / f"copy.{ending}", model=BlobDetector()).geometry
    assert found.centroid.distance(shapely.Point(UTM["transform"] @ (1230, 105))) < 0.05


def test_a_mosaics_gaps_are_skipped_and_its_members_joined(tmp_path):
    whole = planted(200, 400, [(200, 100, 80, 20, 0.2)])
    sources = ""
    for index in (0, 1):
        write_raster(tmp_path / f"{index}.tif", whole[:1, :, 200 * index : 200 * index + 200])
        sources += (
            f'<SimpleSource><SourceFilename relativeToVRT="1">{index}.tif</SourceFilename>'
            '<SrcRect xOff="0" yOff="0" xSize="200" ySize="200"/>'
            f'<DstRect xOff="{40_000 + 200 * index}" yOff="30000" xSize="200" ySize="200"/></SimpleSource>'
        )
    band = f'<VRTRasterBand dataType="Byte" band="1">{sources}</VRTRasterBand>'
    (tmp_path / "mosaic.vrt").write_text(f'<VRTDataset rasterXSize="50000" rasterYSize="50000">{band}</VRTDataset>')
    (found,) = rsdet.detect(tmp_path, model=BlobDetector()).geometry
    assert found.centroid.coords[0] == pytest.approx((40_200, -30_100), abs=0.2)


@pytest.mark.parametrize(("driver", "ending"), [("PNG", "png"), ("GTiff", "tif")])
def test_strips_are_decoded_once(tmp_path, driver, ending):
    values = np.random.default_rng(0).integers(1, 100, (3, 1200, 12_000), np.uint8)
    path = write_raster(tmp_path / f"wide.{ending}", values, driver, **({"zlevel": 1} if driver == "PNG" else {}))
    rsdet.detect(write_raster(tmp_path / "warm.tif", RGB), model=BlobDetector())

    def bytes_read():
        try:
            with open("/proc/self/io") as counters:
                return int(counters.readline().split()[1])
        except OSError:
            pytest.skip("needs Linux's count of the bytes that a process has read")

    before = bytes_read()
    rsdet.detect(path, model=BlobDetector())
    assert bytes_read() - before < 1.2 * path.stat().st_size


@pytest.mark.parametrize("shape", [(300, 5000), (100, 100), (1, 1), (2000, 3)])
def test_odd_shapes_are_fully_covered(tmp_path, shape):
    marks = np.arange(1, shape[0] * shape[1] + 1, dtype="<u4").view(np.uint8).reshape(*shape, 4)[..., :3]

    class Counting(BlobDetector):
        def __call__(self, pixels, min_score):
            self.tiles.append(pixels.reshape(-1, 3) @ [1, 256, 65536])
            return detections([])

    rsdet.detect(write_raster(tmp_path / "a.tif", marks.transpose(2, 0, 1)), model=(detector := Counting()))
    assert len(np.unique(np.concatenate(detector.tiles))) == shape[0] * shape[1]


def test_real_rasters_are_read_as_gdal_shows_them_and_placed_where_it_puts_them(shared):
    paths = [path for path in sorted((shared / "data/rasters").glob("*/*")) if path.suffix != ".msk"]
    assert len(paths) > 30
    for path in paths:
        if path.name == "sar_hh.tif":
            with pytest.raises(RasterError, match="complex"):
                picture(path)
            continue
        with rasterio.open(path) as raster:
            assert_shown_like_gdal(path, raster)
            if path.name != "all-nodata.tif":
                assert_placed_like_gdal(path, raster)


def assert_shown_like_gdal(path, raster):
    shown, colours = picture(path), [colour.name for colour in raster.colorinterp]
    values = raster.read([colours.index(name) + 1 if "red" in colours else 1 for name in ("red", "green", "blue")])
    valid = (raster.dataset_mask() > 0) & np.isfinite(values).all(0)
    if colours == ["palette"]:
        values = np.array([raster.colormap(1)[value][:3] for value in range(256)], np.uint8).T[:, values[0]]
    gaps = cv2.erode((~valid).astype(np.uint8), np.ones((31, 31), np.uint8)) > 0  # and not specks
    assert not shown[:, gaps].any(), path
    if values.dtype == np.uint8 and path.parent.name in ("france-20cm", "usgs-hro"):
        assert np.array_equal(shown[:, valid], values[:, valid]), path
    elif valid.any():
        for ours, theirs in zip(shown[:, valid][:, ::97], values[:, valid][:, ::97], strict=True):
            assert np.ptp(theirs) == 0 or (spearmanr(ours, theirs).statistic > 0.6 and ours.std() > 5), path


def assert_placed_like_gdal(path, raster):
    """A box in the middle of the one tile must land on the middle of the raster."""

    class Middle(BlobDetector):
        def __call__(self, pixels, min_score):
            return detections([[pixels.shape[1] / 2, pixels.shape[0] / 2, 6, 4, 0, 0.9, 0]])

    if max(raster.shape) > 8192:
        layer = rsdet.detect(path, model=Middle(), gsd=4, tile=8192)
    else:
        layer = rsdet.detect(path, model=Middle(), tile=8192)
    expected, pixel = shapely.Point(raster.transform @ (raster.width / 2, raster.height / 2)), min(raster.res)
    if raster.transform.is_identity:
        mark = np.zeros((1, *raster.shape), np.uint8)
        cv2.circle(mark[0], (raster.width - 1, raster.height - 1), 40, 255, -1, shift=1)
        with rasterio.MemoryFile() as memory:
            write_raster(memory.name, mark, rpcs=raster.rpcs)  # its five GCPs lie along one edge
            surveyed_m = np.median([point.z for point in raster.gcps[0]])
            with memory.open() as marked, WarpedVRT(marked, RPC_HEIGHT=surveyed_m) as warped:
                expected = shapely.Point(warped.xy(*np.mean(np.nonzero(warped.read(1)), 1)))
                pixel = 2 * min(warped.res)  # the terrain is not level
    assert layer.geometry[0].centroid.distance(expected) < pixel / 2, path


def test_a_vrt_may_stack_bands_of_different_types(tmp_path):
    bands = ""
    for index, (dtype, name) in enumerate([("uint8", "Byte"), ("float32", "Float32"), ("uint16", "UInt16")]):
        write_raster(tmp_path / f"{index}.tif", RGB[index : index + 1].astype(dtype))
        source = f'<SimpleSource><SourceFilename relativeToVRT="1">{index}.tif</SourceFilename></SimpleSource>'
        bands += f'<VRTRasterBand dataType="{name}" band="{index + 1}">{source}</VRTRasterBand>'
    (tmp_path / "a.vrt").write_text(f'<VRTDataset rasterXSize="160" rasterYSize="120">{bands}</VRTDataset>')
    assert_close(picture(tmp_path / "a.vrt"), RGB, 0)
