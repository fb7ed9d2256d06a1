"""Averages the weights of models that were trained one from another. Usage: average.py OUT MODEL=SHARE...

The first model gives the classes and the description. The mean is steadier on unfamiliar imagery than any of them.
"""

import sys
from pathlib import Path

from rsdet.checkpoints.model_file import save_model
from rsdet.checkpoints.store import load_model
from rsdet.training.config.settings import TrainingSettings
from rsdet.training.init_weights import InitialWeights


def main(out: str, *members: str) -> None:
    shares = {name: float(share) for name, _, share in (member.rpartition("=") for member in members)}
    first = load_model(next(iter(shares)))
    classes, settings = list(first.info.classes), TrainingSettings(first.info.architecture)
    states = {name: InitialWeights(None, name).build(classes, settings).state_dict() for name in shares}
    for key, tensor in first.detector.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(sum(share * states[name][key] for name, share in shares.items()) / sum(shares.values()))
    save_model(Path(out), first.detector, first.info)


if __name__ == "__main__":
    main(*sys.argv[1:])
