"""Loads 50,000 and 500,000 labels in each format, and prints how CPU time and memory grow.

    python benchmarks/label_formats.py [DIALECT...]

Each load runs in a process of its own. The figures leave out what importing rsdet takes.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/datasets"))
import label_writers

COUNTS, PER_IMAGE, SIZE = (50_000, 500_000), 500, (256, 256)
DIALECTS = (
    "dota", "yolo ultralytics oriented", "coco cvat rotation", "cvat boxes", "voc rolabelimg", "x-anylabeling",
    "label studio rectangles", "coco compressed masks",
)  # fmt: skip
LAYERS = ("gpkg", "geojson", "kml")


def write(dialect: str, count: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    scenes = {f"s{at}": label_writers.random_boxes(rng, PER_IMAGE, SIZE) for at in range(count // PER_IMAGE)}
    if dialect in label_writers.RASTERISED:  # drawing a mask is slow, so the images share theirs
        scenes = dict.fromkeys(scenes, scenes["s0"])
    if dialect not in LAYERS:
        label_writers.save(folder, label_writers.WRITERS[dialect](scenes, SIZE), SIZE)
        return
    import geopandas
    import rasterio
    import shapely

    quads = []
    for at, (name, boxes) in enumerate(scenes.items()):
        origin = np.array([500_000 + at % 32 * 300, 5_000_000 + at // 32 * 300])
        grid = rasterio.Affine(1, 0, origin[0], 0, -1, origin[1])
        rasterio.open(folder / f"{name}.tif", "w", "GTiff", *SIZE, 1, "EPSG:32631", grid, "uint8").close()
        quads.append(origin + np.array([label_writers.corners(box) for box in boxes]) * (1, -1))
    layer = geopandas.GeoDataFrame(geometry=shapely.polygons(np.concatenate(quads)), crs=32631).assign(label="ship")
    if dialect == "kml":
        layer = layer.to_crs(4326).drop(columns="label")
        layer.to_file(folder / "labels.kml", driver="KML", layer="ship", use_arrow=True)
    else:
        layer.to_file(folder / f"labels.{dialect}", use_arrow=True)


def peak_megabytes() -> float:
    """The kernel's count for this program alone; `ru_maxrss` starts from the parent's."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def load(folder: Path) -> None:
    from rsdet.datasets.loading import LabelSource

    if labels := next(folder.glob("labels.*"), None):
        import rsdet.datasets.formats.layer  # noqa: F401
    start, before = time.process_time(), peak_megabytes()
    (dataset,) = LabelSource(labels=labels).load([folder], ["val"])
    objects = sum(len(scene.quads) for scene in dataset.scenes)
    print(json.dumps([objects, time.process_time() - start, peak_megabytes() - before]))


def measure(dialect: str, count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        write(dialect, count, Path(folder))
        printed = subprocess.run(
            [sys.executable, __file__, "--load", folder], stdout=subprocess.PIPE, check=True
        ).stdout
    objects, seconds, megabytes = json.loads(printed)
    assert objects == count, f"{dialect} gave {objects:,} of {count:,} objects"
    return seconds, megabytes


def main(dialects: list[str]) -> None:
    print(
        f"| format | CPU seconds, {COUNTS[0]:,} | {COUNTS[1]:,} | ratio | MB, {COUNTS[0]:,} | {COUNTS[1]:,} | ratio |"
    )
    print("|---" * 7 + "|")
    for dialect in dialects or (*DIALECTS, *LAYERS):
        (few_s, few_mb), (many_s, many_mb) = (measure(dialect, count) for count in COUNTS)
        times, memory = f"{few_s:.1f} | {many_s:.1f} | {many_s / few_s:.1f}", f"{few_mb:.0f} | {many_mb:.0f}"
        print(f"| {dialect} | {times} | {memory} | {many_mb / few_mb:.1f} |", flush=True)


if __name__ == "__main__":
    load(Path(sys.argv[2])) if sys.argv[1:2] == ["--load"] else main(sys.argv[1:])
