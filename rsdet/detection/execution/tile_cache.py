"""Finished tiles, kept on disk so that an interrupted run goes on where it stopped."""

import hashlib
import sqlite3
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from rsdet.support.files import writing


class Journal:
    """Lies beside the output, and is deleted when its `with` block ends without an error."""

    def __init__(self, out: Path, fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.path = out.with_name(f".{out.name}.progress")
        self.reused = 0
        with writing(self.path, sqlite3.Error):
            self._database = sqlite3.connect(self.path, isolation_level=None)
            self._database.execute("PRAGMA journal_mode = TRUNCATE")
            self._database.execute("CREATE TABLE IF NOT EXISTS tiles (key BLOB PRIMARY KEY, rows BLOB)")

    def key(self, place: str, pixels: NDArray[np.uint8]) -> bytes:
        """Work is known by the pixels that the model saw, so no change to a raster can go unnoticed."""
        digest = hashlib.sha256(f"{self.fingerprint} {place} {pixels.shape}".encode())
        digest.update(np.ascontiguousarray(pixels).data)
        return digest.digest()

    def get(self, key: bytes) -> torch.Tensor | None:
        with writing(self.path, sqlite3.Error):
            saved = self._database.execute("SELECT rows FROM tiles WHERE key = ?", (key,)).fetchone()
        self.reused += saved is not None
        return None if saved is None else torch.tensor(np.frombuffer(saved[0], "<f8").reshape(-1, 7))

    def put(self, key: bytes, rows: torch.Tensor) -> None:
        with writing(self.path, sqlite3.Error):
            self._database.execute(
                "INSERT OR REPLACE INTO tiles VALUES (?, ?)", (key, rows.numpy().astype("<f8").tobytes())
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with writing(self.path, sqlite3.Error):
            worth_keeping = error and self._database.execute("SELECT 1 FROM tiles LIMIT 1").fetchone()
            self._database.close()
            self.path.with_name(f"{self.path.name}-journal").unlink(missing_ok=True)
            if not worth_keeping:
                self.path.unlink(missing_ok=True)
