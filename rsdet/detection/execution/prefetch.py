"""The tiles of any number of scenes as one stream: read here, predicted by an executor, and handed back in order."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass

from rsdet.detection.execution.local import TileExecutor
from rsdet.detection.execution.tile_cache import TileCache
from rsdet.detection.tiling import TiledScene
from rsdet.detection.tta import TileDetections
from rsdet.imagery.sources import limit_block_cache
from rsdet.imagery.tiles import Tile
from rsdet.support.image_ops import Pixels

type Scales = Sequence[TiledScene]  # one scene at each scale, the nearest to 1 first


@dataclass
class TileResult:
    tiling: TiledScene
    tile: Tile
    pixels: Pixels | None  # None where there is nothing to see
    detections: TileDetections = ()
    cache_key: bytes = b""
    call: tuple[Future[list[TileDetections]], int] | None = None  # a batch in the executor, and the place in it


def predict_tiles(
    scenes: Iterable[Scales], executor: TileExecutor, min_score: float, cache: TileCache | None
) -> Generator[TileResult | Scales]:
    """Each scene's tiles, and then that scene. A scene need stay open only until the next one is asked for."""
    with closing(_read(scenes, cache)) as reads:
        for result in _submit_ahead(reads, executor, min_score):
            if isinstance(result, TileResult) and result.call:
                result.detections = result.call[0].result()[result.call[1]]
                if cache:
                    cache.put(result.cache_key, result.detections)
            yield result


def _read(scenes: Iterable[Scales], cache: TileCache | None) -> Generator[TileResult | Scales]:
    for scales in scenes:
        for tiling in scales:
            with limit_block_cache(tiling.view.cache_bytes(tiling.tile_px, tiling.tile_px)):
                for tile in tiling.tiles:
                    result = TileResult(tiling, tile, tiling.read(tile))
                    if cache and result.pixels is not None:
                        result.cache_key = cache.key(f"{tiling.view.scene.name} {tile}", result.pixels)
                        result.detections = cache.get(result.cache_key)
                    yield result
        yield scales


def _submit_ahead(
    reads: Iterable[TileResult | Scales], executor: TileExecutor, min_score: float
) -> Generator[TileResult | Scales]:
    """Keeps the executor busy, and the pixels in memory few."""
    waiting, batch, held = deque[TileResult | Scales](), list[TileResult](), 0

    def has_pixels(result: TileResult | Scales) -> bool:
        return isinstance(result, TileResult) and result.pixels is not None

    def submit() -> None:
        if batch:
            call = executor.submit([result.pixels for result in batch if result.pixels is not None], min_score)
            for index, result in enumerate(batch):
                result.call = call, index
            batch.clear()

    try:
        for result in reads:
            waiting.append(result)
            held += has_pixels(result)
            if isinstance(result, TileResult) and has_pixels(result) and not result.detections:
                batch.append(result)
            full = held > (executor.calls_at_once() + 1) * executor.batch
            if len(batch) == executor.batch or (full and batch and waiting[0] is batch[0]):
                submit()
            while waiting and (full or not has_pixels(waiting[0])):
                held, full = held - has_pixels(waiting[0]), False
                yield waiting.popleft()
    except Exception:  # what was read before a raster failed is still finished, and so kept for the next run
        submit()
        yield from waiting
        raise
    submit()
    yield from waiting
