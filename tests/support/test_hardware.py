"""With stand-ins for what PyTorch reports of a GPU."""

import pytest
import torch

from rsdet.errors import SettingsError
from rsdet.models.architectures import build_detector
from rsdet.models.assignment.targets import AssignerConfig, Targets
from rsdet.support.hardware import choose_device, choose_precision, is_out_of_memory


@pytest.fixture
def gpus(monkeypatch):
    def install(*capabilities, builds="sm_75 sm_80 sm_90a compute_100"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
        monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)

    return install


@pytest.mark.parametrize(
    ("capabilities", "device"),
    [([(6, 1)], "cpu"), ([(7, 0)], "cpu"), ([(8, 9), (12, 0)], "cuda"), ([(6, 1), (7, 5)], "cuda:1")],
)
def test_auto_takes_only_gpus_that_have_kernels(gpus, caplog, capabilities, device):
    gpus(*capabilities)
    assert str(choose_device()) == device
    assert ("GTX 1080" in caplog.text) == (device == "cpu")


def test_a_named_gpu_without_kernels_is_refused(gpus):
    gpus((6, 1), (8, 0))
    assert str(choose_device("cuda:1")) == "cuda:1"
    with pytest.raises(SettingsError, match="no kernels for the GTX 1080"):
        choose_device("cuda:0")


def test_an_amd_gpu_is_taken(gpus):
    gpus((9, 4), builds="gfx90a gfx942")
    assert str(choose_device()) == "cuda"


@pytest.mark.parametrize(("has_bf16", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_gpu_never_defaults_to_fp16(monkeypatch, has_bf16, precision):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: has_bf16)
    assert choose_precision("auto", torch.device("cuda")) == precision


def test_a_full_memory_is_known_on_every_gpu():
    assert is_out_of_memory(torch.OutOfMemoryError())
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"))
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


@pytest.mark.parametrize("task_aligned", [False, True])
def test_training_reduces_no_int64_which_apples_gpus_could_not(monkeypatch, task_aligned):
    reduced, reduce = [], torch.Tensor.scatter_reduce_
    monkeypatch.setattr(
        torch.Tensor, "scatter_reduce_", lambda *given, **how: reduced.append(given[0].dtype) or reduce(*given, **how)
    )
    box = torch.tensor([[32.0, 32, 30, 12, 0.3]])
    targets = Targets(box, torch.zeros(1, dtype=torch.long), torch.ones(1, dtype=torch.bool), box[:0])
    build_detector("strip-rcnn-n", 1).losses(
        torch.randn(2, 3, 64, 64), [(64, 64)] * 2, [targets] * 2, AssignerConfig(task_aligned=task_aligned)
    )
    assert reduced and torch.int64 not in reduced
