"""The same ground looks the same, whatever its encoding, its exposure and its neighbours."""

import cv2
import numpy as np
import pytest
import rasterio
from helpers import write_raster
from pictures import assert_close, picture, town
from rasterio.windows import Window

from rsdet.imagery.scene import Scene

TOWN = town(400, 400)
DEEP = TOWN.astype(np.uint16) * 6 + 200


def noise(shape, level, deviation, blur=0):
    values = np.random.default_rng(1).normal(size=shape[-2:])
    values = cv2.GaussianBlur(values, (0, 0), blur) if blur else values
    return np.broadcast_to(level + deviation * values / values.std(), shape).copy()


@pytest.fixture
def shown(tmp_path):
    return lambda values, **options: picture(write_raster(tmp_path / "a.tif", values), **options)


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (TOWN, 0),
        (TOWN.astype(np.uint16), 0),
        (DEEP, 3),
        (TOWN.astype(np.uint16) * 257, 3),
        (TOWN.astype(np.int16) * 9 - 900, 3),
        (TOWN / 700 + 0.02, 3),
        ((TOWN / 8).round().astype(np.uint8), 6),
        ((TOWN / 2).round().astype(np.uint8), 25),
        ((TOWN / 4 + 110).round().astype(np.uint8), 6),
        ((TOWN / 3 + [[[60]], [[80]], [[120]]]).round().astype(np.uint8), 6),
    ],
    ids=["8-bit", "8 in 16", "11-bit", "16-bit", "signed", "reflectance", "dark", "dim", "haze", "blue haze"],
)
def test_bit_depth_and_exposure_leave_the_picture_alone(shown, values, levels):
    assert_close(shown(values), TOWN, levels)


@pytest.mark.parametrize("width", [6, 100, 600])
@pytest.mark.parametrize("texture", [0, 500])
@pytest.mark.parametrize("ground", [DEEP, (TOWN // 6)], ids=["16-bit", "dark 8-bit"])
def test_cloud_does_not_change_the_ground_beside_it(shown, ground, width, texture):
    cloud = noise((3, 400, width), 10_000, texture, 2) / (45 if ground.dtype == np.uint8 else 1)
    values = np.concatenate([ground, cloud.clip(0, np.iinfo(ground.dtype).max).astype(ground.dtype)], 2)
    assert_close(shown(values)[..., :400], shown(ground), 6)


def test_small_soft_clouds_do_not_change_the_ground_between_them(shown):
    cover = np.zeros((400, 400))
    for x, y in ((70, 80), (300, 120), (180, 310)):
        cv2.circle(cover, (x, y), 40, 1, -1)
    cover = cv2.GaussianBlur(cover, (0, 0), 7)
    clear = cover < 1e-4
    assert_close(shown((DEEP * (1 - cover) + 10_000 * cover).astype(np.uint16))[:, clear], TOWN[:, clear], 6)


@pytest.mark.parametrize("corner", [(20, 900), (400, 400), (1000, 700)])
def test_a_small_harbour_looks_the_same_in_open_sea(shown, corner):
    values = noise((3, 1500, 1500), 380, 10).astype(np.uint16)
    harbour = np.s_[:, corner[0] : corner[0] + 200, corner[1] : corner[1] + 200]
    values[:, :300, :500] = 10_000  # and a cloud
    values[harbour] = DEEP[:, :200, :200]
    everything = shown(values)
    assert_close(everything[harbour], TOWN[:, :200, :200], 12)
    assert everything[0, 1300:, :300].std() < 4 and everything.min() > 0


@pytest.mark.parametrize(
    ("level", "deviation", "dtype"),
    [(400, 10, "u2"), (3000, 30, "u2"), (40, 2, "u1"), (8, 1, "u1"), (0.03, 0.002, "f4")],
)
@pytest.mark.parametrize("blur", [0, 2])
def test_open_water_is_not_stretched_into_noise(shown, level, deviation, dtype, blur):
    assert shown(noise((3, 500, 500), level, deviation, blur).astype(dtype)).std() < 6


def test_one_boat_in_open_sea_is_shown_with_its_deck(shown):
    values = noise((3, 900, 900), 400, 10).astype(np.uint16)
    values[:, 500:512, 300:340], values[:, 503:509, 310:325] = 1600, 1000
    sea, hull, deck = shown(values)[0, [100, 501, 505], [100, 302, 315]]
    assert sea < 45 and hull > 240 and 120 < deck < 160


def test_a_pixel_does_not_depend_on_its_window_and_levels_do_not_jump(tmp_path):
    ground = town(700, 2600)
    values = (ground * np.linspace(3, 12, 2600)).astype(np.uint16)
    values[:, 300:340, 1000:1200], values[:, 100:110, 690:710] = 0, 0  # a gap, and a speck that is none
    path, rng = write_raster(tmp_path / "a.tif", values, tiled=True), np.random.default_rng(0)
    whole = picture(path)
    for x, y, width, height in [(1190, 330, 60, 60), (700, 105, 9, 9), *rng.integers(1, (2200, 300, 400, 400), (6, 4))]:
        with Scene(str(path)) as scene:
            part = scene.read_rgb(Window(x, y, width, height), height, width).transpose(2, 0, 1)
        assert_close(part, whole[:, y : y + height, x : x + width])
        assert np.array_equal(part == 0, whole[:, y : y + height, x : x + width] == 0)
    streets = np.nanmean(np.where(np.abs(ground[0] - 110.0) < 2, whole[0], np.nan)[350:], 0)
    assert np.abs(np.diff(streets)).max() < 1.5


@pytest.mark.parametrize(("ground", "most"), [(TOWN, 1.1), (DEEP, 10)], ids=["8-bit", "16-bit"])
def test_a_window_of_a_huge_raster_reads_only_its_neighbourhood(tmp_path, monkeypatch, ground, most):
    path, read, window = tmp_path / "huge.tif", [], Window(51_200, 51_200, 512, 512)
    with rasterio.open(path, "w", "GTiff", 99_000, 99_000, 3, dtype=ground.dtype, tiled=True, sparse_ok=True) as out:
        out.write(np.tile(ground, (1, 2, 2))[:, :512, :512], window=window)
    original = Scene.read_values
    monkeypatch.setattr(Scene, "read_values", lambda *given: read.append(given[2]) or original(*given))
    with Scene(str(path)) as scene:
        assert_close(scene.read_rgb(window, 512, 512)[:400, :400].transpose(2, 0, 1), TOWN, 3)
    assert 0 < np.prod(read, 1).sum() < most * 512**2


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("photometric", ["MINISBLACK", "MINISWHITE"])
def test_few_bits_and_white_as_zero(tmp_path, bits, photometric):
    top = 2**bits - 1
    values = (TOWN[:1] / 255 * top).round().astype(np.uint8)
    stored = top - values if photometric == "MINISWHITE" else values
    path = write_raster(tmp_path / "a.tif", stored, nbits=bits, photometric=photometric)
    assert_close(picture(path)[:1], values * (255 // top), 0)


def radar_picture():
    values = np.random.default_rng(0).rayleigh(18, (1, 300, 300)) + 1
    values[:, 100:112, 80:130] *= 12
    return values.clip(1, 255).astype(np.uint8)


RADAR = radar_picture()
DECIBELS = 20 * np.log10(RADAR / 255, dtype=np.float32)


@pytest.mark.parametrize(
    "values",
    [
        RADAR,
        RADAR.astype(np.uint16) * 37,
        RADAR / 900,
        DECIBELS,
        DECIBELS + 55,
        (DECIBELS * 100 - 300).astype(np.int16),
    ],
    ids=["8-bit", "16-bit", "float", "decibels", "positive decibels", "hundredths of a decibel"],
)
def test_radar_in_any_encoding_is_shown_as_linear_amplitude(shown, values):
    assert_close(shown(values, radar=True), RADAR.repeat(3, 0), int(values is not RADAR))


def test_radar_power_is_known_by_its_name(tmp_path):
    path = write_raster(tmp_path / "a.tif", (RADAR / 200) ** 2)
    with rasterio.open(path, "r+") as raster:
        raster.descriptions = ("Sigma0_VV",)
    assert_close(picture(path, radar=True)[:1], RADAR)


@pytest.mark.parametrize("ship", [1, 300])
def test_radar_sea_stays_dark_and_visible_however_bright_its_ships(shown, ship):
    values = np.random.default_rng(0).rayleigh(80, (1, 300, 300))
    values[:, 100:112, 80:130] *= ship
    assert 12 < np.median(shown(values.astype(np.float32), radar=True)) < 40
