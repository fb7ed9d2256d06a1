"""The archives that the DOTA and FAIR1M test servers take."""

import datetime
import logging
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np

from rsdet.classes import ClassList
from rsdet.datasets.labelled import LabelledScene
from rsdet.datasets.layouts import Layout
from rsdet.evaluation.results import Results
from rsdet.imagery.sources import open_raster
from rsdet.support.files import file_name_part, staged
from rsdet.support.wording import counted

log = logging.getLogger(__name__)

SUBMISSION_MARK = b"rsdet"  # the archive's comment


def write_submission(path: Path, results: Results, scenes: Sequence[LabelledScene], layout: Layout) -> None:
    """Classes are spelt as the benchmark spells them, and each has its file even if nothing was found."""
    classes = ClassList(layout.classes)
    label = np.array([classes.add(name) for name in results.classes], int)[results.label]
    log.info("%s is to hold %s in %s.", path, counted(len(label), "box", "boxes"), counted(len(scenes), "scene"))
    with staged(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.comment = SUBMISSION_MARK
        if layout.name == "fair1m":
            for scene, in_scene in zip(scenes, results.by_scene(len(scenes)), strict=True):
                number = re.sub(r"^(?:P0*|[tv]_)(?=\d+$)", "", scene.name)
                names = [classes.names[at] for at in label[in_scene]]
                archive.writestr(
                    f"test/{file_name_part(number)}.xml", _fair1m_xml(number, scene, results.keep(in_scene), names)
                )
            return
        images = [re.sub(r"[\s%]", lambda match: quote(match[0]), scene.name) for scene in scenes]
        for index, name in enumerate(classes.names):
            of_class = results.keep(label == index)
            rows = zip(
                of_class.scene.tolist(), of_class.score.tolist(), of_class.quads.reshape(-1, 8).tolist(), strict=True
            )
            lines = (f"{images[scene]} {score:.6g}{' %.2f' * 8 % tuple(quad)}\n" for scene, score, quad in rows)
            archive.writestr(f"Task1_{file_name_part(name)}.txt", "".join(lines))


def _fair1m_xml(number: str, scene: LabelledScene, results: Results, names: list[str]) -> bytes:
    size = {"width": 1000, "height": 1000, "depth": 3}  # what the authors' converter writes for every image
    if scene.image:
        with open_raster(str(scene.image)) as raster:
            size |= {"width": raster.width, "height": raster.height}
    objects = [
        {
            "coordinate": "pixel",
            "type": "rectangle",
            "description": "None",
            "possibleresult": {"name": name, "probability": f"{score:.6g}"},
            "points": {"point": [f"{x:.2f},{y:.2f}" for x, y in (*quad, quad[0])]},
        }
        for name, score, quad in zip(names, results.score, results.quads, strict=True)
    ]
    research = {"version": "4.0", "provider": "rsdet", "author": "rsdet", "pluginname": "FAIR1M"}
    root = _element(
        "annotation",
        {
            "source": {"filename": f"{number}.tif", "origin": "GF2/GF3"},
            "research": research | {"pluginclass": "object detection", "time": datetime.date.today()},
            "size": size,
            "objects": {"object": objects},
        },
    )
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def _element(tag: str, content: Any) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    if not isinstance(content, dict):
        element.text = str(content)
        return element
    for name, value in content.items():
        element.extend([_element(name, item) for item in (value if isinstance(value, list) else [value])])
    return element
