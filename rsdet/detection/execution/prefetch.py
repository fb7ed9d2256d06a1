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

_MAX_BATCH = 64

type Scales = Sequence[TiledScene]  # one scene at each scale, the nearest to 1 first


@dataclass
class TileResult:
    tiling: TiledScene
    tile: Tile
    pixels: Pixels | None  # None where there is nothing to see
    planned: bool  # and not read only to follow a long object out of the area of interest
    detections: TileDetections = ()
    cache_key: bytes = b""
    call: tuple[Future[list[TileDetections]], int] | None = None  # a batch in the executor, and the place in it


def predict_tiles(
    scenes: Iterable[Scales], executor: TileExecutor, min_score: float, cache: TileCache | None
) -> Generator[TileResult | Scales]:
    """Each scene's tiles, and then that scene. A scene need stay open only until the next one is asked for."""
    with closing(_read(scenes, cache)) as reads:
        for result in _submit_ahead(reads, executor, min_score):
            if isinstance(result, TileResult):
                if result.call:
                    result.detections = result.call[0].result()[result.call[1]]
                    if cache:
                        cache.put(result.cache_key, result.detections)
                result.tiling.finished[result.tile] = result.detections
            yield result


def _read(scenes: Iterable[Scales], cache: TileCache | None) -> Generator[TileResult | Scales | None]:
    """None asks that every tile so far be finished before reading goes on."""
    for scales in scenes:
        for tiling in scales:
            tiles = tiling.tiles
            while tiles:
                with limit_block_cache(tiling.view.cache_bytes(tiling.tile_px, tiling.tile_px)):
                    for tile in tiles:
                        result = TileResult(tiling, tile, tiling.read(tile), planned=tiles is tiling.tiles)
                        if cache and result.pixels is not None:
                            result.cache_key = cache.key(f"{tiling.view.scene.name} {tile}", result.pixels)
                            result.detections = cache.get(result.cache_key)
                        yield result
                if tiling.covers_scene:
                    break
                yield None
                tiles = tiling.missing_tiles()
        yield scales


def _submit_ahead(
    reads: Iterable[TileResult | Scales | None], executor: TileExecutor, min_score: float
) -> Generator[TileResult | Scales]:
    """Keeps the executor busy, and the pixels in memory few. Loads are counted in batches."""
    waiting, batch, held = deque[TileResult | Scales](), list[TileResult](), 0.0

    def load(result: TileResult | Scales) -> float:
        if not isinstance(result, TileResult) or result.pixels is None:
            return 0
        return min(max(result.tile.width * result.tile.height / executor.batch_pixels, 1 / _MAX_BATCH), 1)

    def submit() -> None:
        if batch:
            call = executor.submit([result.pixels for result in batch if result.pixels is not None], min_score)
            for index, result in enumerate(batch):
                result.call = call, index
            batch.clear()

    def drain() -> Generator[TileResult | Scales]:
        submit()
        while waiting:
            yield waiting.popleft()

    try:
        for result in reads:
            if result is None:
                yield from drain()
                held = 0
                continue
            waiting.append(result)
            held += load(result)
            if isinstance(result, TileResult) and load(result) and not result.detections:
                batch.append(result)
                if sum(map(load, batch)) + load(result) > 1:  # another like it would not fit
                    submit()
            while waiting and (not load(waiting[0]) or held > executor.calls_at_once() + 1):
                if batch and waiting[0] is batch[0]:
                    submit()
                held -= load(waiting[0])
                yield waiting.popleft()
    except Exception:  # what was read before a raster failed is still finished, and so kept for the next run
        yield from drain()
        raise
    yield from drain()
