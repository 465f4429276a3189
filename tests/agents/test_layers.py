import copy

import pytest
import torch

from rltrain.agents.networks import MLP, Arithmetic
from rltrain.agents.optimizer import Adam


def gradients(mlp, x, bf16):
    mlp = copy.deepcopy(mlp)
    x = x.clone().requires_grad_()
    with Arithmetic(bf16):
        y = mlp(x)
        y.sin().sum().backward()
    return [y.detach(), x.grad, *(p.grad for p in mlp.parameters())]


@pytest.mark.parametrize("source", [0, 1, 2], ids="from the bias of layer {}".format)
def test_bf16_leaves_large_values_their_detail(source):
    torch.manual_seed(0)
    mlp = MLP([2, 128, 128, 1], "relu")
    mlp.linears[source].bias.data += 1000.3
    x = torch.randn(64, 2, requires_grad=True)
    results = []
    for bf16 in (False, True):
        with Arithmetic(bf16):
            q = mlp(x)
            results.append((q.detach(), *torch.autograd.grad(q.sum(), x)))
    (q, slope), (rounded_q, rounded_slope) = results
    assert 0 < (rounded_q - q).square().mean().sqrt() < 0.05 * q.std()
    # The actor follows the mean slope, so an error common to all rows would not average out.
    assert (rounded_slope - slope).mean(0).norm() < 0.02 * slope.norm(dim=1).mean()


def test_bf16_weight_gradients_are_close_without_kinks_to_cross():
    torch.manual_seed(0)
    mlp = MLP([9, 128, 128, 128, 4], "silu")
    x = torch.randn(33, 9) + 3
    ours, theirs = (gradients(mlp, x, bf16) for bf16 in (True, False))
    for rounded, exact in zip(ours, theirs, strict=True):
        assert 0 < (rounded - exact).norm() < 0.003 * exact.norm()


def test_adam_without_the_fused_operator_takes_the_same_steps():
    torch.manual_seed(0)
    networks = [MLP([3, 8, 2], "tanh").double()]
    networks.append(copy.deepcopy(networks[0]))
    fused, unfused = (Adam(network, 0.01, 0.1) for network in networks)
    unfused.fused = False
    for x in torch.randn(6, 4, 3).double():
        for network, adam in zip(networks, (fused, unfused), strict=True):
            adam.minimize(network(x).square().mean())
    torch.testing.assert_close(fused.vector, unfused.vector)


def test_denormals_are_flushed_in_an_update_and_only_there():
    tiny = torch.tensor([1e-38])
    with Arithmetic(bf16=False):
        assert tiny * 0.01 == 0
    assert tiny * 0.01 > 0
