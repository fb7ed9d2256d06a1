"""Failures that a user can mend. Each message is one sentence: the file, the cause, the way out."""

from rsdet.support.redaction import redact


class RsdetError(Exception):
    """Base of every expected failure; the command line prints it without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class SettingsError(RsdetError):
    """Options that are out of range or contradict each other."""


class RasterError(RsdetError):
    """Imagery that cannot be read or used."""


class LabelError(RsdetError):
    """Labels, areas or saved detections that cannot be read or used."""


class ModelError(RsdetError):
    """A model file that cannot be opened."""


class OutputError(RsdetError):
    """A result that cannot be written."""


class TrainingError(RsdetError):
    """A run that cannot start or go on."""


class ClusterError(RsdetError):
    """A Dask cluster that cannot be reached or used."""
