"""One self-contained HTML page about an evaluation."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import jinja2
import numpy as np
from numpy.typing import NDArray

from rsdet.datasets.labelled import LabelledScene
from rsdet.evaluation import tables
from rsdet.evaluation.error_analysis import confusion_matrix
from rsdet.evaluation.matching import sides
from rsdet.evaluation.metrics import FALSE_ALARM, Curve, Scores
from rsdet.imagery.scene import Scene
from rsdet.imagery.view import SceneView
from rsdet.outputs.preview import draw_quads
from rsdet.support.files import staged
from rsdet.support.image_ops import as_rgb

_CHIPS = 24
_CHIP_PX = 176
_CURVE_POINTS = 300
_LABEL_COLOUR, _FALSE_ALARM_COLOUR, _MISS_COLOUR = (80, 255, 80), (255, 60, 60), (255, 225, 0)


class _Chip(NamedTuple):
    jpeg: str
    caption: str
    scene: str


def write_report(
    path: Path,
    summary: dict[str, Any],
    scores: Scores,
    scenes: Sequence[LabelledScene],
    open_scene: Callable[[str], Scene],
) -> None:
    """`open_scene` shows an image as the model saw it."""
    results, truth = scores.found, scores.truth
    has_image = np.array([scene.image is not None for scene in scenes])
    alarms = np.flatnonzero(scores.confident() & (scores.outcome == FALSE_ALARM) & has_image[results.scene])
    alarms = _worst_of_each_class(alarms, results.score[alarms], results.label[alarms])
    misses = scores.missed()
    misses = misses[has_image[truth.scene[misses]]]
    misses = _worst_of_each_class(misses, sides(truth.quads[misses]).prod(1), truth.label[misses])

    def chip(scene: int, label: int, quad: NDArray[np.float64], colour: tuple[int, int, int], note: str = "") -> _Chip:
        picture = _chip_picture(scenes[scene], open_scene, quad, colour)
        return _Chip(picture, results.classes[label] + note, scenes[scene].name)

    matrix = confusion_matrix(scores)
    shown = [*np.flatnonzero(scores.objects), len(results.classes)]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("rsdet.evaluation", "."), autoescape=True)
    page = environment.get_template("report.html").render(
        summary=summary,
        percent=tables.percent,
        sentences=tables.protocol_sentences(summary),
        class_table=tables.class_table(summary),
        count_table=tables.count_table(summary),
        curves={name: _curve_points(curve) for name, curve in scores.curves.items()},
        matrix_names=[[*results.classes, "background"][label] for label in shown],
        matrix=matrix[np.ix_(shown, shown)].tolist(),
        has_images=has_image.any(),
        misses=[chip(truth.scene[i], truth.label[i], truth.quads[i], _MISS_COLOUR) for i in misses],
        alarms=[
            chip(results.scene[i], results.label[i], results.quads[i], _FALSE_ALARM_COLOUR, f" {results.score[i]:.2f}")
            for i in alarms
        ],
    )
    with staged(path) as draft:
        draft.write_text(page, "utf-8")


def _worst_of_each_class(
    items: NDArray[np.intp], badness: NDArray[np.float64], label: NDArray[np.intp]
) -> NDArray[np.intp]:
    """The classes take turns, so that one does not fill the page."""
    order = np.lexsort((-badness, label))
    turn = np.arange(len(order)) - np.searchsorted(label[order], label[order])
    return items[order[np.lexsort((-badness[order], turn))][:_CHIPS]]


def _curve_points(curve: Curve) -> str:
    if not len(curve.recall):
        return ""
    # Even steps of recall, each with the detection before it, keep the curve's drops.
    steps = np.searchsorted(curve.recall, np.linspace(0, curve.recall[-1], _CURVE_POINTS))
    chosen = np.unique([*steps, *(steps - 1).clip(0), len(curve.recall) - 1])
    points = [(0, curve.precision[0]), *zip(curve.recall[chosen], curve.precision[chosen], strict=True)]
    return " ".join(f"{100 * recall:.1f},{100 - 100 * precision:.1f}" for recall, precision in points)


def _chip_picture(
    labelled: LabelledScene, open_scene: Callable[[str], Scene], quad: NDArray[np.float64], colour: tuple[int, int, int]
) -> str:
    with open_scene(str(labelled.image)) as scene:
        extent = np.ptp(SceneView(scene).from_raster(quad), axis=0).max()
        view = SceneView(scene, scale=_CHIP_PX / max(1.6 * extent, 64))
        size = np.minimum(_CHIP_PX, (view.width, view.height))
        origin = (view.from_raster(quad).mean(0) - size / 2).clip(0, (view.width, view.height) - size).astype(int)
        rgb = as_rgb(view.read(*origin.tolist(), *size.tolist()))
    draw_quads(rgb, view.from_raster(labelled.quads) - origin, _LABEL_COLOUR)
    draw_quads(rgb, view.from_raster(quad[None]) - origin, colour)
    return base64.b64encode(cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()).decode()
