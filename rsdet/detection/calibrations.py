"""Gives each member of an ensemble the calibration that was fitted for it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rsdet.checkpoints.calibration import Calibration
from rsdet.checkpoints.model_file import open_model
from rsdet.detection.predictor import Predictor
from rsdet.errors import ModelError, SettingsError
from rsdet.support.files import PathLike
from rsdet.support.redaction import display_name

log = logging.getLogger(__name__)

UNCALIBRATED_WARNING = "Pooling WITHOUT calibration: an overconfident member will outrank a better one."
# What it costs to give a calibration to a member. Raw scores differ by at most 1, so names count first.
_SAME_STEM_COST, _OTHER_NAME_COST, _OTHER_WEIGHTS_COST = 10, 20, 10_000
_REORDERING_COST = 0.1
_UNLIKE_SCORES = 0.2


class Member(NamedTuple):
    name: str
    weights: str = ""  # their digest; empty for saved results that do not record it
    calibration: Calibration | None = None  # the one in its model file
    scores: NDArray[np.float64] | None = None  # of saved results


def member_calibrations(
    members: Sequence[Member], files: Sequence[PathLike], uncalibrated: bool
) -> list[Calibration | None]:
    """From `files`, in whatever order they come, or else each member's own. A raw pool must be asked for."""
    if files and (uncalibrated or len(files) != len(members)):
        raise SettingsError(f"Give one --calibration for each of the {len(members)} members, and no --uncalibrated.")
    if files:
        return [*_assign(members, files)]
    # A model alone reports its raw scores, so that its saved results can be calibrated later.
    if uncalibrated or len(members) == 1:
        return [None] * len(members)
    for member in members:
        if member.calibration is None:
            raise SettingsError(
                f"{member.name} has no calibration, and raw scores pooled can do worse than either member; run "
                "`rsdet calibrate` for each member and give each result as --calibration, or add --uncalibrated."
            )
    return [member.calibration for member in members]


def _read(path: Path) -> Calibration:
    """From its own file, or from a model file that carries one."""
    if path.suffix.lower() != ".safetensors":
        return Calibration.load(path)
    model = open_model(path)
    if model.info.calibration is None:
        raise ModelError(f"{path} carries no calibration; make one with `rsdet calibrate`.")
    return replace(model.info.calibration, weights=Predictor(model).weights)


def _assign(members: Sequence[Member], files: Sequence[PathLike]) -> list[Calibration]:
    from scipy.optimize import linear_sum_assignment  # slow to import

    calibrations = [_read(Path(file)) for file in files]
    costs = np.array([[_mismatch(member, calibration) for calibration in calibrations] for member in members])
    order = linear_sum_assignment(costs + _REORDERING_COST * (1 - np.eye(len(members))))[1]
    for position, (member, chosen) in enumerate(zip(members, order, strict=True)):
        file, made_for, cost = display_name(files[chosen]), calibrations[chosen].made_for, costs[position, chosen]
        if cost >= _OTHER_WEIGHTS_COST:
            raise SettingsError(
                f"{file} was fitted for other weights than those of {member.name} (it names {made_for}); "
                f"run `rsdet calibrate` for {member.name}."
            )
        if cost > _OTHER_NAME_COST + _UNLIKE_SCORES:
            log.warning("Nothing shows that %s was fitted for %s; check that it was.", file, member.name)
        elif chosen != position:
            log.info("%s takes %s, which was made for %s.", member.name, file, made_for)
    return [calibrations[chosen] for chosen in order]


def _mismatch(member: Member, calibration: Calibration) -> float:
    if member.weights and calibration.weights:
        return 0 if member.weights == calibration.weights else _OTHER_WEIGHTS_COST
    distance = _score_distance(member.scores, np.array(calibration.quantiles))
    if member.name == calibration.made_for:
        return distance
    same_stem = PurePath(member.name).stem == PurePath(calibration.made_for).stem
    return distance + (_SAME_STEM_COST if same_stem else _OTHER_NAME_COST)


def _score_distance(scores: NDArray[np.float64] | None, quantiles: NDArray[np.float64]) -> float:
    """Wasserstein's, over the range that both have, since results may be cut at different thresholds. 1 if unknown."""
    if scores is None:
        return 1
    lowest = max(scores.min(initial=math.inf), quantiles.min(initial=math.inf))
    scores, quantiles = scores[scores >= lowest], quantiles[quantiles >= lowest]
    if not len(scores) or not len(quantiles):
        return 1
    return float(np.abs(np.quantile(scores, np.linspace(0, 1, len(quantiles))) - quantiles).mean())
