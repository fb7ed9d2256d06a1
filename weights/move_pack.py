"""Moves a pack's pixels over a narrow link, as JPEG in parts of under 55 MB. For packs of three bands.

Usage: `move_pack.py shrink RUN/pack PARTS` on one machine, and `move_pack.py expand RUN/pack PARTS` on the other.
Copy the rest of the run's folder as it is.
"""

import itertools
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

BLOCK, BLOCKS_IN_A_PICTURE = 64, 1000  # a column of blocks, within JPEG's 65,535 rows
PART_BYTES = 52_000_000
JPEG = [cv2.IMWRITE_JPEG_QUALITY, 90, cv2.IMWRITE_JPEG_OPTIMIZE, 1]


def shrink(pack: Path, parts: Path) -> None:
    parts.mkdir(parents=True)
    pixels, part = np.memmap(pack / "pixels.bin", np.uint8, "r").reshape(-1, BLOCK, 3), 0
    for number, top in enumerate(range(0, len(pixels), BLOCK * BLOCKS_IN_A_PICTURE)):
        picture = np.ascontiguousarray(pixels[top : top + BLOCK * BLOCKS_IN_A_PICTURE, :, ::-1])
        with zipfile.ZipFile(path := parts / f"{part:04}.zip", "a") as archive:
            archive.writestr(f"{number:06}.jpg", cv2.imencode(".jpg", picture, JPEG)[1].data)
        part += path.stat().st_size > PART_BYTES


def expand(pack: Path, parts: Path) -> None:
    numbers = itertools.count()
    with open(pack / "pixels.bin", "wb") as file, ThreadPoolExecutor() as decoders:
        for archive in map(zipfile.ZipFile, sorted(parts.glob("*.zip"))):
            if any(name != f"{next(numbers):06}.jpg" for name in archive.namelist()):
                sys.exit(f"A part before {archive.filename} is missing.")
            file.writelines(decoders.map(decode, map(archive.read, archive.namelist())))


def decode(jpeg: bytes) -> memoryview:
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB).data


if __name__ == "__main__":
    {"shrink": shrink, "expand": expand}[sys.argv[1]](*map(Path, sys.argv[2:]))
