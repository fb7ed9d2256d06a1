"""Trains a run that `rsdet train --pack-only` prepared: `python -m rsdet.training.fit RUN`.

It needs no geospatial library, and runs on Python 3.12, as many GPU hosts require.
"""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from rsdet.errors import RsdetError, TrainingError
from rsdet.support.hardware import prepare_cpu
from rsdet.training.artifacts.folder import RunFolder
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.data.batches import CropSampler
from rsdet.training.data.object_sampler import ObjectSampler
from rsdet.training.data.pack import is_pack, open_pack
from rsdet.training.data.scene import TrainingScene
from rsdet.training.distributed import init_distributed
from rsdet.training.init_weights import SCRATCH, InitialWeights
from rsdet.training.trainer import Trainer


def crop_sampler(scenes: Sequence[TrainingScene], settings: TrainingSettings) -> CropSampler:
    if settings.sampling == "objects":
        return ObjectSampler(scenes, settings)
    from rsdet.training.data.tile_sampler import TileSampler  # it lays tiles as `split` does, which needs Shapely

    return TileSampler(scenes, settings)


def fit(run: Path, device: str = "auto") -> None:
    folder = RunFolder(run)
    if not is_pack(folder.pack):
        raise TrainingError(f"{run} holds no packed scenes; prepare it with `rsdet train --pack-only`.")
    settings, info = folder.read_settings()
    detector = InitialWeights(settings.architecture, SCRATCH).build(list(info.classes), settings)
    with init_distributed(device) as world, folder.locked(world.is_main):
        trainer = Trainer(detector, info, settings, folder, world)
        trainer.restore()
        trainer.fit(crop_sampler(open_pack(folder.pack), settings), world.is_main)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--device", default="auto")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    prepare_cpu()
    try:
        fit(**vars(parser.parse_args()))
    except RsdetError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:  # the trainer has saved, and said so
        sys.exit(130)
