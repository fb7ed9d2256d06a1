"""Finished tiles, kept on disk so that an interrupted run goes on where it stopped."""

import hashlib
import sqlite3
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


class TileCache:
    """Lies beside the output, and is deleted when its `with` block ends without an error."""

    def __init__(self, out: Path, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.path = out.with_name(f".{out.name}.progress")
        self.reused = 0
        with writing(self.path, sqlite3.Error):
            self._database = sqlite3.connect(self.path, isolation_level=None)
            # A log spares each tile a wait for the disk. Held by one process, it works on network drives too.
            for setting in (
                "page_size = 1024",
                "locking_mode = EXCLUSIVE",
                "journal_mode = WAL",
                "synchronous = NORMAL",
            ):
                self._database.execute(f"PRAGMA {setting}")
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with writing(self.path, sqlite3.Error):
            worth_keeping = error and self._database.execute("SELECT 1 FROM tiles LIMIT 1").fetchone()
            self._database.close()
            if not worth_keeping:
                self.path.with_name(f"{self.path.name}-wal").unlink(missing_ok=True)
                self.path.unlink(missing_ok=True)
