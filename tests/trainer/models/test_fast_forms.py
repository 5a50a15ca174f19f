"""The fast forms equal the plain blocks."""

import copy

import pytest
import torch

from seld_trainer.models.fast import optimize_for_cpu
from seld_trainer.models.layers import ConvPool, Separable


def assert_fast_form_is_equal(plain, x):
    """Compare the outputs, the gradients and the running statistics."""
    fast, y = copy.deepcopy(plain), x.detach().requires_grad_(x.requires_grad)
    [fast] = optimize_for_cpu(torch.nn.Sequential(fast))
    assert type(fast) is not type(plain)
    expected, result = plain(x), fast(y)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(result)
    for output in (expected, result):
        output.backward(weights)
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in fast.parameters())
    for actual, reference in zip([y, *fast.parameters()], [x, *plain.parameters()], strict=True):
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in (actual, reference))
        torch.testing.assert_close(*gradients, atol=5e-3, rtol=1e-3)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


MODIFICATIONS = {
    "none": lambda block: None,
    "eval": lambda block: block.eval(),
    "eval norm": lambda block: block.bn.eval(),
    "training norm": lambda block: block.eval().bn.train(),
    "frozen conv": lambda block: block.conv.requires_grad_(False),
    "hook": lambda block: block.bn.register_forward_hook(lambda module, inputs, output: -output),
    "pre-hook": lambda block: block.pool.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "other norm": lambda block: setattr(block, "bn", torch.nn.GroupNorm(2, 8)),
    "cumulative norm": lambda block: setattr(block.bn, "momentum", None),
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
@pytest.mark.parametrize(
    ("shape", "pool"), [((3, 7, 250, 32), (5, 4)), ((5, 10, 16, 33), (4, 4)), ((2, 3, 1, 8), (1, 2))]
)
def test_fast_conv_pool_equals_the_plain_block(shape, pool, modification):
    torch.manual_seed(0)
    block = ConvPool(shape[1], 8, pool)
    for values in (block.bn.weight, block.bn.bias, block.bn.running_mean):
        torch.nn.init.normal_(values)
    MODIFICATIONS[modification](block)
    assert_fast_form_is_equal(block, (torch.randn(shape) + 1).requires_grad_(shape[0] == 5 and modification == "none"))


@pytest.mark.parametrize("modification", ["none", "hook", "frozen"])
def test_fast_separable_equals_the_plain_block(modification):
    torch.manual_seed(0)
    block = Separable(5, 8)
    block.depthwise5.requires_grad_(modification != "frozen")
    if modification == "hook":
        block.depthwise3.register_forward_hook(lambda module, inputs, output: output.relu())
    assert_fast_form_is_equal(block, torch.randn(3, 5, 12, 17, requires_grad=True))


def test_the_fast_separable_block_trains_in_bfloat16():
    torch.manual_seed(0)
    block, x = Separable(5, 8), torch.randn(3, 5, 12, 17, requires_grad=True)
    block.pointwise = torch.nn.Identity()  # since a ReLU near zero turns rounding into a large modification
    expected = torch.autograd.grad(block(x).square().sum(), [x, block.depthwise5.weight])
    [block] = optimize_for_cpu(torch.nn.Sequential(block))
    with torch.autocast("cpu", torch.bfloat16):
        loss = block(x).float().square().sum()
    for result, exact in zip(torch.autograd.grad(loss, [x, block.depthwise5.weight]), expected, strict=True):
        assert (result - exact).norm() < 0.02 * exact.norm()
