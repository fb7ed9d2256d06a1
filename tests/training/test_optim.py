import pytest
import torch
from torch import nn

from rsdet.training.optim import Ema, Muon


@pytest.mark.parametrize("shape", [(48, 96), (96, 48), (64, 32, 3, 3)])
def test_muon_steps_along_the_gradients_polar_factor(shape):
    """Two parameters of one shape go through together, and must not mix."""
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.zeros(shape)) for _ in range(2)]
    for parameter, scale in zip(parameters, (1e-3, 100), strict=True):
        parameter.grad = scale * torch.randn(shape)
    muon = Muon(parameters, weight_decay=0)
    muon.param_groups[0]["lr"] = 1
    muon.step()
    for parameter in parameters:
        u, _, vt = torch.linalg.svd(parameter.grad.flatten(1), full_matrices=False)
        step = -parameter.detach().flatten(1)
        assert torch.cosine_similarity(step.flatten(), (u @ vt).flatten(), 0) > 0.97
        assert step.square().mean().sqrt() == pytest.approx(0.2, rel=0.2)  # as AdamW's, whatever the gradient's size


def test_muon_keeps_momentum_and_decays_weights():
    parameter = nn.Parameter(torch.ones(32, 32))
    muon = Muon([parameter], weight_decay=0.5)
    muon.param_groups[0]["lr"] = 0.1
    parameter.grad = torch.zeros(32, 32)
    muon.step()
    torch.testing.assert_close(parameter.detach(), torch.full((32, 32), 0.95))
    for gradient in (torch.eye(32), torch.zeros(32, 32)):
        parameter.grad, before = gradient, parameter.detach().clone()
        muon.step()
    assert ((0.95 * before - parameter).diagonal() > 0.05).all()


@pytest.mark.parametrize("decay", [0, 0.9])
def test_the_average_follows_weights_and_statistics(decay):
    model = nn.BatchNorm1d(1)
    ema, expected = Ema(model, decay), 1.0
    for step, value in enumerate([5.0, -3, 8], start=1000):
        model.weight.data.fill_(value)
        model.running_var.fill_(value)
        ema.update(step)
        expected = decay * expected + (1 - decay) * value
    assert [ema.model.weight.item(), ema.model.running_var.item()] == pytest.approx([expected] * 2, rel=1e-5)
    ema.update(0)  # at first it does not lag at all
    assert ema.model.weight.item() == 8
