"""A picture of some labels on their images, to check that they were read as they were drawn."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from rasterio.windows import Window

from rsdet.datasets.labelled import UNREVIEWED, Dataset, LabelledScene
from rsdet.errors import LabelError, OutputError
from rsdet.imagery.scene import Scene
from rsdet.support.files import PREVIEW_MARK, staged

_PANELS, _COLUMNS, _PANEL_PX, _DPI = 12, 4, 512, 100
_OBJECTS_ACROSS = 10  # a panel's side, in lengths of the object at its centre
_SMALLEST_SIDE_PX = 384
_TRIES = 50  # objects of a class that are considered for a panel
_CLASSES_SHOWN = 40
_COLOURS = ("cyan", "yellow", "magenta", "darkorange", "lime", "cornflowerblue", "pink", "violet", "turquoise", "tan")


def check_preview_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise OutputError(f"{path} does not end in a picture format; use .png or .jpg.")


def write_label_preview(datasets: Sequence[Dataset], path: Path, bands: Sequence[int] | None = None) -> None:
    """Up to twelve places, with the classes taking turns. Difficult objects are dashed, and rejected boxes red."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # slow to import
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    scenes = [scene for dataset in datasets for scene in dataset.scenes if scene.image and len(scene.quads)]
    if not scenes:
        raise LabelError(f"{datasets[0].path} has no labelled image to show; leave --preview out.")
    counts = Counter(name for scene in scenes for name in scene.classes[scene.difficult != UNREVIEWED])
    colours = dict(zip((name for name, _ in counts.most_common()), itertools.cycle(_COLOURS), strict=False))
    panels = list(itertools.islice(_places(scenes, list(colours)), _PANELS))
    columns = min(max(len(panels), 1), _COLUMNS)
    rows, inches = max(math.ceil(len(panels) / columns), 1), _PANEL_PX * (2 if len(panels) == 1 else 1) / _DPI
    legend_inches = 0.3 * (1 + min(len(counts), _CLASSES_SHOWN) // (2 * columns))
    figure = Figure((columns * inches, rows * (inches + 0.3) + legend_inches), _DPI, layout="constrained")
    for number, (scene, window) in enumerate(panels, 1):
        _draw(figure.add_subplot(rows, columns, number), scene, window, colours, bands)
    shown = counts.most_common(_CLASSES_SHOWN)
    legend = figure.legend(
        [Patch(color=colours[name]) for name, _ in shown],
        [f"{name}: {count:,}" for name, count in shown],
        loc="outside lower center",
        ncols=2 * columns,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the font lacks some scripts
        canvas.draw()
    (header := PngInfo()).add_text("Comment", PREVIEW_MARK)
    with staged(path) as draft:
        picture = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        picture.save(draft, compress_level=1, quality=90, pnginfo=header, comment=PREVIEW_MARK)


def _places(scenes: list[LabelledScene], classes: list[str]) -> Iterator[tuple[LabelledScene, Window]]:
    """Windows round objects picked at random, none of which an earlier window shows."""
    scene_of = np.repeat(np.arange(len(scenes)), [len(scene.quads) for scene in scenes])
    quads, names = np.concatenate([s.quads for s in scenes]), np.concatenate([s.classes for s in scenes])
    rng, shown = np.random.default_rng(0), np.zeros(len(quads), bool)
    picks = [rng.permutation(np.flatnonzero(names == name))[:_TRIES] for name in classes[:_PANELS]]
    centres = quads.mean(1)
    for index in itertools.chain.from_iterable(itertools.zip_longest(*picks)):
        if index is not None and not shown[index]:
            scene = scenes[scene_of[index]]
            with Scene(str(scene.image)) as raster:
                whole = np.array([raster.width, raster.height])
            size = np.minimum(max(_OBJECTS_ACROSS * np.ptp(quads[index], axis=0).max(), _SMALLEST_SIDE_PX), whole)
            corner = np.clip(centres[index] - size / 2, 0, whole - size)
            shown |= (scene_of == scene_of[index]) & ((centres >= corner) & (centres <= corner + size)).all(1)
            yield scene, Window(*corner.astype(int).tolist(), *size.astype(int).tolist())


def _draw(
    axes: Any, scene: LabelledScene, window: Window, colours: dict[str, str], bands: Sequence[int] | None
) -> None:
    from matplotlib.collections import PolyCollection

    zoom = min(2 * _PANEL_PX / max(window.width, window.height), 1)
    with Scene(str(scene.image), bands=bands) as raster:
        rgb = raster.read_rgb(window, math.ceil(window.height * zoom), math.ceil(window.width * zoom))
    (top, bottom), (left, right) = window.toranges()
    axes.imshow(rgb[..., :3] if rgb.shape[2] >= 3 else rgb[..., [0, 0, 0]], extent=(left, right, bottom, top))
    near = scene.keep(((scene.quads.max(1) >= (left, top)) & (scene.quads.min(1) <= (right, bottom))).all(1))
    edges = [
        colours[name] if flag != UNREVIEWED else "grey" for name, flag in zip(near.classes, near.difficult, strict=True)
    ]
    for quads, colour, style in (
        (near.quads[near.difficult == 0], list(itertools.compress(edges, near.difficult == 0)), "solid"),
        (near.quads[near.difficult > 0], list(itertools.compress(edges, near.difficult > 0)), "dashed"),
        (scene.negatives, "red", "solid"),
    ):
        axes.add_collection(
            PolyCollection(list(quads), facecolors="none", edgecolors=colour, linestyles=style), autolim=False
        )
    axes.set_title(scene.name[-50:], fontsize=10, parse_math=False)
    axes.set_axis_off()
