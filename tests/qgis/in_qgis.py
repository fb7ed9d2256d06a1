"""Runs in QGIS's Python: detects through the Processing script, reviews a box, and reports what QGIS made of it.

Usage: in_qgis.py EXAMPLES RSDET FOLDER
"""

import json
import os
import sys
from pathlib import Path

from qgis.core import (
    QgsApplication,
    QgsFeature,
    QgsGeometry,
    QgsMapRendererSequentialJob,
    QgsMapSettings,
    QgsProcessingContext,
    QgsProcessingFeedback,
    QgsProcessingOutputLayerDefinition,
    QgsProject,
    QgsRasterLayer,
    QgsRectangle,
    QgsVectorLayer,
    edit,
)
from qgis.gui import QgsGui
from qgis.PyQt.QtCore import QSize


def detect(raster, area):
    sys.path += [str(examples), f"{QgsApplication.pkgDataPath()}/python/plugins"]
    from processing.gui.Postprocessing import handleAlgorithmResults
    from qgis_detect import Detect

    algorithm, context, feedback = Detect().create(), QgsProcessingContext(), QgsProcessingFeedback()
    context.setProject(QgsProject.instance())
    output = QgsProcessingOutputLayerDefinition(str(folder / "objects.gpkg"), QgsProject.instance())
    parameters = {"INPUT": raster, "AOI": area, "PROGRAM": str(program), "OUTPUT": output}
    _, refused = algorithm.run(
        parameters | {"CLASSES": "dragon"}, QgsProcessingContext(), failure := QgsProcessingFeedback()
    )
    results, succeeded = algorithm.run(parameters, context, feedback)
    assert succeeded and not refused, feedback.textLog()
    handleAlgorithmResults(algorithm, context, feedback, False, results)
    (loaded,) = QgsProject.instance().mapLayers().values()
    return loaded, failure.textLog()


def choose(layer, feature, label):
    """As the attribute form does it."""
    field = layer.fields().indexOf("review")
    editor = QgsGui.editorWidgetRegistry().create(layer, field, None, None)
    box = editor.widget()
    box.setCurrentIndex(box.findText(label))
    layer.changeAttributeValue(feature.id(), field, editor.value())
    return [box.itemText(index) for index in range(box.count())]


def render(layers, path):
    settings = QgsMapSettings()
    settings.setLayers(layers)
    settings.setExtent(layers[-1].extent())
    settings.setOutputSize(QSize(1000, 1000))
    job = QgsMapRendererSequentialJob(settings)
    job.start()
    job.waitForFinished()
    job.renderedImage().save(str(path))


def main():
    raster = QgsRasterLayer(str(examples / "harbour.tif"))
    area, whole = QgsVectorLayer(f"Polygon?crs={raster.crs().authid()}", "area", "memory"), raster.extent()
    north = QgsFeature()
    north.setGeometry(
        QgsGeometry.fromRect(QgsRectangle(whole.xMinimum(), whole.center().y(), whole.xMaximum(), whole.yMaximum()))
    )
    area.dataProvider().addFeatures([north])
    loaded, failure = detect(raster, area)

    opened = QgsVectorLayer(f"{folder / 'objects.gpkg'}|layername=objects")
    with edit(opened):
        for feature, label in zip(
            list(opened.getFeatures()), ["rejected"] * 5 + ["accepted"] * 5 + ["not reviewed"], strict=False
        ):
            choices = choose(opened, feature, label)
    render([opened, raster], folder / "map.png")
    legends = [[category.label() for category in layer.renderer().categories()] for layer in (loaded, opened)]
    (folder / "report.json").write_text(json.dumps({"legends": legends, "choices": choices, "failure": failure}))
    QgsProject.instance().clear()


if __name__ == "__main__":
    examples, program, folder = map(Path, sys.argv[1:])
    application = QgsApplication([], True, str(folder / "profile"))
    application.initQgis()
    QgsGui.editorWidgetRegistry().initEditors()
    main()
    # After an algorithm has raised an error, a standalone QGIS 3.22 crashes as Python shuts down.
    os._exit(0)
