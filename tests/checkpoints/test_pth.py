"""Against what `torch.save` was given."""

import collections
import contextlib
import io
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from rsdet.checkpoints.pth import read_checkpoint
from rsdet.errors import ModelError

pytestmark = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return io.FileIO, (str(self.path), "w")


def state():
    table = torch.arange(24.0).view(4, 6)
    return collections.OrderedDict(
        whole=table,
        shared=table,
        view=table[1:, ::2].T,
        parameter=torch.nn.Parameter(torch.ones(2)),
        empty=torch.zeros(0, 3),
        counter=torch.tensor(7),
        **{str(dtype): table.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.bool)},
    )


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_are_read_and_other_objects_are_never_built(tmp_path, is_zip, protocol):
    logs = collections.defaultdict(list, loss=[np.float32(1), np.arange(3)])
    extras = [Path("run"), logs, {1, 2}, collections.deque([1]), b"\xff", MakesAFile(tmp_path / "proof")]
    content = {"state_dict": state(), "meta": {"CLASSES": ("船",), "extras": extras}}
    torch.save(content, tmp_path / "m", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    tensors, meta = read_checkpoint(tmp_path / "m")
    torch.testing.assert_close(safetensors.torch.load(safetensors.torch.save(tensors)), state(), rtol=0, atol=0)
    assert meta["CLASSES"] == ("船",) and not (tmp_path / "proof").exists()


def test_a_pickled_module_is_named_as_one(tmp_path, is_zip):
    torch.save({"model": torch.nn.Linear(1, 1)}, tmp_path / "m", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ModelError, match="state_dict"):
        read_checkpoint(tmp_path / "m")


def test_a_small_file_cannot_claim_all_memory(tmp_path, is_zip):
    torch.save({"a": torch.ones(1).expand(1 << 20, 1 << 20)}, tmp_path / "m", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ModelError, match="unpacks to over"):
        read_checkpoint(tmp_path / "m")


def test_damage_gives_an_expected_error(tmp_path, is_zip):
    torch.save(state(), content := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    whole, rng = content.getvalue(), np.random.default_rng(0)
    for position in rng.integers(len(whole), size=100):
        (tmp_path / "m").write_bytes(whole[:position])
        with pytest.raises(ValueError):
            read_checkpoint(tmp_path / "m")
        (tmp_path / "m").write_bytes(whole[:position] + rng.bytes(1) + whole[position + 1 :])
        with contextlib.suppress(ValueError, ModelError):
            read_checkpoint(tmp_path / "m")
