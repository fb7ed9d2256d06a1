"""Models, tiles and scenes made from the reference data."""

import sys

import cv2
import rasterio
import torch
from measure import HERE, SHARED

from rsdet.checkpoints.store import load_model

sys.path.append(str(HERE.parent / "tests"))
from reference_data import seeded_state

DOTA = SHARED / "data/aerial/dota/train"


def seeded_weights(name):
    return seeded_state(SHARED / "reference" / name / "keys.json")


def seeded_model(name, folder):
    torch.save(seeded_weights(name), folder / "seeded.pth")
    return load_model(folder / "seeded.pth")


def tile_of(name, folder, split="train"):
    pixels = cv2.imread(str(DOTA.with_name(split) / f"images/{name}.webp"))[:1024, :1024]
    assert pixels.shape == (1024, 1024, 3)
    cv2.imwrite(str(folder / f"{name}.png"), pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), folder / f"{name}.png"


def patchwork(side, crowded=False):
    """Real 1024-pixel tiles, or one marina many times, side by side: (row, column, pixels) of each."""
    paths = [path for path in sorted((DOTA / "images").iterdir()) if "__" in path.name]
    tiles = [tile for path in paths if (tile := cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)).shape[:2] == (1024, 1024)]
    tiles = [cv2.imread(str(DOTA / "images/P0706.webp"), cv2.IMREAD_COLOR_RGB)[:1024, :1024]] if crowded else tiles
    places = [(row, column) for row in range(0, side, 1024) for column in range(0, side, 1024)]
    for number, (row, column) in enumerate(places):
        yield row, column, tiles[number % len(tiles)][: side - row, : side - column]


def write_scene(path, side, filled_side, crowded=False):
    placing = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.25, 0, 500_000, 0, -0.25, 5_000_000)}
    layout = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "yes"}
    offset = (side - filled_side) // 2048 * 1024
    with rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", **placing, **layout) as out:
        for row, column, pixels in patchwork(filled_side, crowded):
            window = rasterio.windows.Window(offset + column, offset + row, *pixels.shape[1::-1])
            out.write(pixels.transpose(2, 0, 1), window=window)
    return path


def write_chips(folder, count, side):
    """Small georeferenced parts of the marina, too far apart on the map to be joined."""
    folder.mkdir()
    ((_, _, pixels),) = patchwork(1024, crowded=True)
    for number in range(count):
        row, column = (at * (1024 - side) // 15 for at in divmod(number % 256, 16))
        placing = {"crs": "EPSG:32631", "transform": rasterio.Affine(0.25, 0, 500_000 + side * number, 0, -0.25, 5e6)}
        with rasterio.open(folder / f"{number}.tif", "w", "GTiff", side, side, 3, dtype="uint8", **placing) as out:
            out.write(pixels[row : row + side, column : column + side].transpose(2, 0, 1))
    return folder
