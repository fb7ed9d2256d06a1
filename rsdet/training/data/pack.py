"""Scenes decoded once into a folder, from which any process can cut crops without a raster library.

`pixels.bin` holds square blocks of raw pixels, and leaves out those that are black or unlabelled.
`scenes.pt` holds the labels, and for each scene a grid of its blocks' numbers.
"""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from rsdet.models.assignment.targets import Targets
from rsdet.support.files import writing
from rsdet.training.data.scene import TrainingScene

_BLOCK = 64
_BLOCKS_AT_ONCE = 32  # along each side of one read
_ARRAYS = ("labelled_boxes", "negatives")


def write_pack(scenes: Sequence[TrainingScene], bands: int, folder: Path, progress: bool = False) -> None:
    grids = [np.zeros([math.ceil(side / _BLOCK) for side in scene.stored_size[::-1]], np.int32) for scene in scenes]
    parts = [(scene, grid, corner) for scene, grid in zip(scenes, grids, strict=True) for corner in _corners(scene)]
    with writing(folder, RuntimeError), ThreadPoolExecutor(threads := torch.get_num_threads()) as readers:
        folder.mkdir(exist_ok=True)
        with (
            open(folder / "pixels.bin", "wb") as file,
            tqdm(desc="Packing", total=len(parts), disable=None if progress else True) as bar,
        ):
            file.write(bytes(_BLOCK * _BLOCK * bands))  # block 0 is black
            for some in itertools.batched(parts, 2 * threads):
                for (_, grid, (row, column)), blocks in zip(
                    some, readers.map(lambda part: _read_blocks(part[0], *part[2]), some), strict=True
                ):
                    filled = blocks.any((2, 3, 4))
                    numbers = file.tell() // blocks[0, 0].size + np.arange(filled.sum())
                    grid[row : row + filled.shape[0], column : column + filled.shape[1]][filled] = numbers
                    file.write(blocks[filled].data)
                    bar.update()
        write_labels(scenes, grids, bands, folder)


def write_labels(scenes: Sequence[TrainingScene], grids: Sequence[NDArray[np.int32]], bands: int, folder: Path) -> None:
    records = [
        vars(scene) | {name: torch.from_numpy(getattr(scene, name)) for name in _ARRAYS}
        | {"read": torch.from_numpy(grid), "targets": vars(scene.targets)}
        for scene, grid in zip(scenes, grids, strict=True)
    ]  # fmt: skip
    torch.save({"bands": bands, "scenes": records}, folder / "scenes.part")
    (folder / "scenes.part").replace(folder / "scenes.pt")  # last, so that it marks a whole pack


def is_pack(folder: Path) -> bool:
    return (folder / "scenes.pt").is_file()


def open_pack(folder: Path) -> list[TrainingScene]:
    index = torch.load(folder / "scenes.pt", weights_only=True)
    store = _BlockStore(folder / "pixels.bin", index["bands"])
    return [
        TrainingScene(
            **record | {name: record[name].numpy() for name in _ARRAYS}
            | {"read": _PackedPixels(store, record["read"].numpy()), "targets": Targets(**record["targets"])}
        )
        for record in index["scenes"]
    ]  # fmt: skip


@dataclass
class _BlockStore:
    path: Path
    bands: int

    @cached_property
    def blocks(self) -> NDArray[np.uint8]:
        """Mapped, so that the system's cache serves every worker and gives way when memory is short."""
        return np.asarray(np.memmap(self.path, np.uint8, "r")).reshape(-1, _BLOCK, _BLOCK * self.bands)


@dataclass(frozen=True)
class _PackedPixels:
    store: _BlockStore
    grid: NDArray[np.int32]

    def __call__(self, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        numbers = self.grid[y // _BLOCK : -(-(y + height) // _BLOCK), x // _BLOCK : -(-(x + width) // _BLOCK)]
        rows = self.store.blocks[numbers[:, None], np.arange(_BLOCK)[:, None]]
        pixels = rows.reshape(len(numbers) * _BLOCK, -1, self.store.bands)
        return pixels[y % _BLOCK : y % _BLOCK + height, x % _BLOCK : x % _BLOCK + width]


def _corners(scene: TrainingScene) -> list[tuple[int, int]]:
    """The first block's row and column of each read that meets the labelled part, from the top."""
    bounds = (scene.labelled_boxes / scene.enlargement).clip(0, np.tile(scene.stored_size, 2) - 1)
    reads = {
        (row * _BLOCKS_AT_ONCE, column * _BLOCKS_AT_ONCE)
        for left, top, right, bottom in (bounds // (_BLOCK * _BLOCKS_AT_ONCE)).astype(int).tolist()
        for row in range(top, bottom + 1)
        for column in range(left, right + 1)
    }
    return sorted(reads)


def _read_blocks(scene: TrainingScene, row: int, column: int) -> NDArray[Any]:
    """(rows, columns, side, side, bands)."""
    x, y, (width, height), side = column * _BLOCK, row * _BLOCK, scene.stored_size, _BLOCK * _BLOCKS_AT_ONCE
    pixels = scene.read(x, y, min(side, width - x), min(side, height - y))
    pixels = np.pad(pixels, [(0, -len(pixels) % _BLOCK), (0, -pixels.shape[1] % _BLOCK), (0, 0)])
    return pixels.reshape(len(pixels) // _BLOCK, _BLOCK, -1, _BLOCK, pixels.shape[2]).swapaxes(1, 2)
