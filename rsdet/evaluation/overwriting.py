"""What the outputs of `eval` and `calibrate` may not replace."""

import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rsdet.datasets.labelled import Dataset
from rsdet.errors import RsdetError
from rsdet.evaluation.submission import SUBMISSION_MARK
from rsdet.imagery.memory import original_sources
from rsdet.support.files import PathLike, check_outputs

# How the scores, a calibration and the report begin.
_OUR_TEXT = re.compile(rb'^{\s+"(map|format_version)": |<title>rsdet evaluation')


def check_spares_inputs(outputs: Sequence[PathLike | None], source: Dataset, others: Sequence[object]) -> None:
    """Every file in a dataset's folder is an input, unless an earlier run of these commands wrote it."""
    images = [file for scene in source.scenes if scene.image for file in original_sources(str(scene.image))]
    check_outputs(outputs, [source.path, *source.files, *images, *others], _is_earlier_output)


def _is_earlier_output(path: Path) -> bool:
    with suppress(OSError, RsdetError, zipfile.BadZipFile), path.open("rb") as file:
        if path.suffix.lower() == ".zip":
            return zipfile.ZipFile(file).comment == SUBMISSION_MARK
        if _OUR_TEXT.search(file.read(512)):
            return True
        from rsdet.outputs.layers import read_provenance  # GeoPandas is slow to import

        provenance = read_provenance(path)
        return provenance is not None and provenance.command == "eval"
    return False
