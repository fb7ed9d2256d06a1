"""The authors' outputs for seeded weights, and how to compare with them."""

import json
import math
import zlib

import numpy as np
import torch


def seeded_state(keys_file):
    """A state dict under the authors' names, drawn as the reference outputs' README prescribes."""
    state = {}
    for key, recipe in json.loads(keys_file.read_text()).items():
        rng = np.random.RandomState(zlib.crc32(recipe.get("same_as", key).encode()))
        if "std" in recipe:
            values = rng.normal(recipe["mean"], recipe["std"], recipe["shape"])
        elif "low" in recipe:
            values = rng.uniform(recipe["low"], recipe["high"], recipe["shape"])
        else:
            values = np.broadcast_to(recipe["value"], recipe["shape"])
        state[key] = torch.from_numpy(np.array(values, recipe["dtype"]))
    return state


def assert_dense(ours, theirs, limit=1e-4):
    assert ours.shape == theirs.shape
    assert np.abs(ours.detach().numpy() - theirs).max() <= limit * np.abs(theirs).max()


def assert_same_boxes(boxes, scores, labels, their_rows, their_labels, pixels=0.05):
    """As sets, with 1% allowed to go unmatched on either side."""
    ours, theirs = torch.column_stack([boxes, scores]).double(), torch.from_numpy(their_rows).double()
    distance = torch.cdist(ours[:, :4], theirs[:, :4], p=math.inf)
    distance[labels[:, None] != torch.as_tensor(their_labels)] = math.inf
    gap, nearest = distance.min(1)
    turn = (ours[:, 4] - theirs[nearest, 4] + math.pi / 2) % math.pi - math.pi / 2
    matched = (gap <= pixels) & (turn.abs() <= 2e-3) & ((ours[:, 5] - theirs[nearest, 5]).abs() <= 1e-3)
    assert len(nearest[matched].unique()) >= 0.99 * max(len(ours), len(theirs))
