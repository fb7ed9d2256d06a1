"""A QGIS Processing script that runs `rsdet detect` on a raster layer and loads the result, styled for review.

In QGIS, open the Processing Toolbox and choose Scripts > Add Script to Toolbox. The script runs in QGIS's own Python,
which may be an older one. It starts rsdet as a separate program, so nothing need be installed into QGIS.
"""

import os
import shutil
from pathlib import Path

from qgis.core import (
    QgsProcessing,
    QgsProcessingAlgorithm,
    QgsProcessingException,
    QgsProcessingParameterFeatureSource,
    QgsProcessingParameterFile,
    QgsProcessingParameterRasterLayer,
    QgsProcessingParameterString,
    QgsProcessingParameterVectorDestination,
    QgsSettings,
    QgsVectorLayer,
)
from qgis.PyQt.QtCore import QProcess, QProcessEnvironment

PROGRAM_SETTING = "rsdet/program"
# These point at QGIS's own Python, GDAL and PROJ, whose versions differ from rsdet's.
QGIS_VARIABLES = ("PYTHONHOME", "PYTHONPATH", "GDAL_DATA", "GDAL_DRIVER_PATH", "PROJ_DATA", "PROJ_LIB")
FLAGS = {"CLASSES": "--classes", "MIN_SCORE": "--min-score", "MODEL": "--model"}


class Detect(QgsProcessingAlgorithm):
    def name(self):
        return "rsdet_detect"

    def displayName(self):
        return "Detect objects (rsdet)"

    def shortHelpString(self):
        return "Finds objects in a raster layer. In the result, set <i>review</i> to accepted or rejected."

    def createInstance(self):
        return Detect()

    def initAlgorithm(self, config=None):
        program = QgsSettings().value(PROGRAM_SETTING) or shutil.which("rsdet")
        polygons = [QgsProcessing.SourceType.TypeVectorPolygon]
        for parameter in (
            QgsProcessingParameterRasterLayer("INPUT", "Imagery"),
            QgsProcessingParameterFeatureSource("AOI", "Only within these polygons", polygons, optional=True),
            QgsProcessingParameterString("CLASSES", "Classes, such as ship,plane", optional=True),
            QgsProcessingParameterString("MIN_SCORE", "Lowest score to keep", optional=True),
            QgsProcessingParameterString("MODEL", "Model name or file", optional=True),
            QgsProcessingParameterFile("PROGRAM", "The rsdet program", defaultValue=program),
            QgsProcessingParameterVectorDestination("OUTPUT", "Objects", polygons[0]),
        ):
            self.addParameter(parameter)

    def processAlgorithm(self, parameters, context, feedback):
        raster = self.parameterAsRasterLayer(parameters, "INPUT", context)
        if raster is None or raster.providerType() != "gdal":
            raise QgsProcessingException("rsdet reads files and URLs; export this layer as a GeoTIFF first.")
        out = self.parameterAsOutputLayer(parameters, "OUTPUT", context)
        arguments = ["detect", f"--out={out}"]
        if raster.crs().isValid():  # it counts only if the file states none
            arguments.append(f"--crs={raster.crs().toWkt()}")
        if parameters.get("AOI"):
            area = self.parameterAsCompatibleSourceLayerPath(parameters, "AOI", context, ["shp"], "gpkg", feedback)
            arguments.append(f"--aoi={area}")
        for name, flag in FLAGS.items():
            if value := self.parameterAsString(parameters, name, context).strip():
                arguments.append(f"{flag}={value}")

        program = self.parameterAsFile(parameters, "PROGRAM", context)
        run(program, [*arguments, "--", raster.source()], feedback)
        QgsSettings().setValue(PROGRAM_SETTING, program)
        to_load = context.layersToLoadOnCompletion()
        if out in to_load and out.lower().endswith(".gpkg"):  # Processing would open it without its style
            layer = QgsVectorLayer(f"{out}|layername={Path(out).stem}", Path(out).stem)
            context.temporaryLayerStore().addMapLayer(layer)
            context.setLayersToLoadOnCompletion({layer.id() if key == out else key: to_load[key] for key in to_load})
        return {"OUTPUT": out}


def run(program, arguments, feedback):
    """Shows the program's messages as they come, and stops it if the user cancels."""
    environment = QProcessEnvironment.systemEnvironment()
    for name in QGIS_VARIABLES:
        environment.remove(name)
    environment.insert("PYTHONUTF8", "1")
    process = QProcess()
    process.setProcessEnvironment(environment)
    process.setProcessChannelMode(QProcess.ProcessChannelMode.MergedChannels)
    process.start(program, arguments)
    if not process.waitForStarted():
        where = r".venv\Scripts\rsdet.exe" if os.name == "nt" else ".venv/bin/rsdet"
        raise QgsProcessingException(f"{program} cannot be started; choose the rsdet program, such as {where}.")
    line, finished = "rsdet failed.", False
    while not finished:
        finished = process.waitForFinished(200) or process.state() == QProcess.ProcessState.NotRunning
        if feedback.isCanceled():
            process.kill()
            process.waitForFinished()
            raise QgsProcessingException("Cancelled. The same run, into the same file, resumes.")
        while process.canReadLine():
            line = bytes(process.readLine()).decode("utf-8", "replace").rstrip()
            feedback.pushConsoleInfo(line)
    if process.exitStatus() != QProcess.ExitStatus.NormalExit or process.exitCode():
        raise QgsProcessingException(line)
