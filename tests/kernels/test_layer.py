import pytest
import torch

from diffusionlm_kernels import layer
from diffusionlm_kernels.cpu.linear import PackedWeight
from diffusionlm_kernels.linear import Linear

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def check(fused, reference, learnt, others, dtype):
    results = []
    for function, kind in ((fused, dtype), (reference, torch.float64)):
        inputs = [x.bfloat16().to(kind).requires_grad_() for x in learnt]
        outputs = function(*inputs, *others)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        weights = [torch.arange(o.numel()).view(o.shape).sin().bfloat16().to(kind) for o in outputs]
        results.append([x.double() for x in (*outputs, *torch.autograd.grad(outputs, inputs, weights))])
    torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 2), (70, 34), (3, 128)])
def test_fused_operations_match_float64_references(tokens, width, dtype):
    torch.manual_seed(0)
    check(
        layer.rms_norm,
        layer.rms_norm_reference,
        [torch.randn(tokens, width), torch.randn(width)],
        [1e-5],
        dtype,
    )
    check(layer.swiglu, layer.swiglu_reference, [4 * torch.randn(tokens, 2 * width)], [], dtype)
    for rows in (1, 2):
        angles = torch.randn(rows, tokens, width // 2)
        others = [angles.cos(), angles.sin(), 2, None]
        check(
            layer.rotate_heads,
            layer.rotate_heads_reference,
            [torch.randn(2, tokens, 10, width)],
            others,
            dtype,
        )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_extreme_values_stay_finite_and_nan_is_not_hidden(dtype):
    x = torch.tensor([[-1e4, 1e4, torch.nan, 1, 1, 1]], dtype=dtype)
    torch.testing.assert_close(layer.swiglu(x), layer.swiglu_reference(x), equal_nan=True)
    assert layer.rms_norm(x, torch.ones(6, dtype=dtype), 1e-5).isnan().all()


def test_keys_are_written_to_their_slots_and_nowhere_else():
    qkv, angles, index = torch.randn(2, 3, 6, 8), torch.randn(2, 3, 4), torch.tensor([[0, 1, 2], [6, 3, 4]])
    results = [
        rotate(qkv, angles.cos(), angles.sin(), 2, layer.Slots(*torch.full((2, 2, 2, 7, 8), torch.nan), index))
        for rotate in (layer.rotate_heads, layer.rotate_heads_reference)
    ]
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (33, 7), (96, 130)])
def test_packed_bfloat16_product_matches_float64(outputs, inputs):
    weight = torch.randn(outputs, inputs).bfloat16()
    packed = PackedWeight(weight)
    for rows in [*range(18), 131]:
        x = torch.randn(rows, inputs).bfloat16()
        torch.testing.assert_close(packed.multiply(x).double(), x.double() @ weight.double().T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (96, 130)])
def test_packed_product_matches_float64(outputs, inputs, narrow):
    weight = torch.randn(outputs, inputs)
    weight = weight.bfloat16().float() if narrow else weight
    packed = PackedWeight(weight)
    assert packed.panels.itemsize == (2 if narrow else 4)
    for rows in [*range(18), 131]:
        x = torch.randn(rows, inputs)
        torch.testing.assert_close(packed.multiply(x).double(), x.double() @ weight.double().T, atol=1e-4, rtol=1e-5)


def test_packed_copy_follows_the_weights():
    linear, x = Linear(8, 8), torch.randn(2, 8)
    optimiser = torch.optim.AdamW(linear.parameters(), lr=1, fused=True)

    def update():
        linear(x).sum().backward()
        optimiser.step()

    for change in (
        lambda: torch.nn.init.normal_(linear.weight),
        update,
        lambda: torch.nn.init.eye_(linear.weight),
    ):
        change()
        with torch.inference_mode():
            torch.testing.assert_close(linear(x), x @ linear.weight.T)
        assert linear.packed is not None
