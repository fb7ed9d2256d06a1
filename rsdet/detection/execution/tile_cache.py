"""Finished tiles, kept on disk so that an interrupted run goes on where it stopped."""

import hashlib
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from rsdet.detection.tta import TileDetections
from rsdet.geometry.detections import Detections
from rsdet.support.files import writing

_COMMIT_EVERY_S = 1  # each commit waits for the disk, which takes longer than a small tile does


class TileCache:
    """Lies beside the output, and is deleted when its `with` block ends without an error."""

    def __init__(self, out: Path, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.path = out.with_name(f".{out.name}.progress")
        self.reused, self._next_commit = 0, 0.0
        with writing(self.path, sqlite3.Error):
            self._database = sqlite3.connect(self.path)
            self._database.execute("PRAGMA journal_mode = TRUNCATE")
            self._database.execute("CREATE TABLE IF NOT EXISTS tiles (key BLOB PRIMARY KEY, rows BLOB)")

    def key(self, place: str, pixels: NDArray[np.uint8]) -> bytes:
        """Work is known by the pixels that the model saw, so no change to a raster can go unnoticed."""
        digest = hashlib.sha256(f"{self.fingerprint} {place} {pixels.shape}".encode())
        digest.update(np.ascontiguousarray(pixels).data)
        return digest.digest()

    def get(self, key: bytes) -> TileDetections:
        """Empty if the tile is not here."""
        with writing(self.path, sqlite3.Error):
            saved = self._database.execute("SELECT rows FROM tiles WHERE key = ?", (key,)).fetchone()
        self.reused += saved is not None
        by_variant = msgspec.msgpack.decode(saved[0], type=list[bytes]) if saved else []
        return [Detections.from_rows(torch.tensor(np.frombuffer(rows, "<f8").reshape(-1, 7))) for rows in by_variant]

    def put(self, key: bytes, detections: TileDetections) -> None:
        packed = msgspec.msgpack.encode([variant.rows().numpy().astype("<f8").tobytes() for variant in detections])
        with writing(self.path, sqlite3.Error):
            self._database.execute("INSERT OR REPLACE INTO tiles VALUES (?, ?)", (key, packed))
            if time.monotonic() >= self._next_commit:
                self._database.commit()
                self._next_commit = time.monotonic() + _COMMIT_EVERY_S

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with writing(self.path, sqlite3.Error):
            worth_keeping = error and self._database.execute("SELECT 1 FROM tiles LIMIT 1").fetchone()
            with closing(self._database), suppress(sqlite3.Error):  # which would hide the error that ends the run
                if worth_keeping:
                    self._database.commit()
            self.path.with_name(f"{self.path.name}-journal").unlink(missing_ok=True)
            if not worth_keeping:
                self.path.unlink(missing_ok=True)
