"""Each kernel against the reference on the CPU in float32, on odd shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.kernels.cases import (
    ROUTERS,
    batch_of,
    batch_of_states,
    expert_weights,
    in_pieces,
    ints,
    low_bit_matrix,
    mixture,
    random_updates,
    recurrent_part,
    recurrent_pass,
    recurrent_width,
    rows_only,
    with_updates,
)
from tokenmill.kernels import groups
from tokenmill.kernels.cuda.steps import laid_out, views
from tokenmill.kernels.interface import Activation, Attention, Norm, Rotary
from tokenmill.kernels.recurrent import NO_STATE, StateField
from tokenmill.kernels.reference import ACTIVATIONS, ReferenceKernels
from tokenmill.kernels.transfers import Transfers

pytestmark = pytest.mark.gpu
REFERENCE = ReferenceKernels()
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def cuda_kernels(dtype, int8=False):
    from tokenmill.kernels.cuda.kernels import CudaKernels

    return CudaKernels(torch.device("cuda"), getattr(torch, dtype), int8)


@pytest.fixture
def kernels(dtype):
    return cuda_kernels(dtype)


def both(kernels, rows, width, deviation=1):
    """Equal numbers on the CPU and on the card, where they are an unaligned slice of columns."""
    whole = (deviation * torch.randn(rows, width + 3)).to(kernels.dtype)
    return whole.float()[:, 1:-2].clone(), whole.cuda()[:, 1:-2]


def on_card(part):
    tensors = {name: getattr(part, name) for name in part.__slots__}
    return replace(part, **{k: v.cuda() for k, v in tensors.items() if torch.is_tensor(v)})


def tiled(batch, padding):
    size = len(batch.positions) + padding
    return views(torch.from_numpy(laid_out(batch, size)).cuda(), size)


def assert_near(got, wanted, dtype=None, steps=1):
    errors = (got.float().cpu() - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-9)
    assert errors.max() < steps * TOLERANCES[dtype or got.dtype]


@pytest.mark.parametrize(
    ("rows", "count", "size"), [(1, 1, 5), (37, 1, 70), (3, 7, 20), (2, 1, 5000)]
)
@pytest.mark.parametrize("centered", [False, True])
def test_norm(kernels, rows, count, size, centered):
    bias = torch.randn(count, size) if centered else None
    norm = Norm(torch.randn(count, size), 0.1, bias, centered, gain=0.7)
    x, there = both(kernels, rows, count * size)
    assert_near(kernels.norm(there, on_card(norm)), REFERENCE.norm(x, norm))
    assert_near(kernels.norm(there, on_card(norm), there), REFERENCE.norm(x, norm) + 0.7 * x)


@pytest.mark.parametrize(("rows", "width"), [(19, 70), (2, 2054)])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(kernels, name, gated, rows, width):
    activation, (x, there) = Activation(name, gated), both(kernels, rows, width, deviation=3)
    assert_near(kernels.activate(there, activation), REFERENCE.activate(x, activation))


@pytest.mark.parametrize("gates", [1, 70])
def test_gate(kernels, gates):
    (x, there), (logits, beside) = both(kernels, 19, 70), both(kernels, 19, gates, deviation=3)
    assert_near(kernels.gate(there, beside), x * logits.sigmoid())


def test_clamped_swiglu(kernels):
    activation, (x, there) = Activation("clamped_swiglu", True, 7.0), both(kernels, 3, 70, 9)
    assert_near(kernels.activate(there, activation), REFERENCE.activate(x, activation))


@pytest.mark.parametrize("kind", ["convolution", "plain convolution", "delta", "mamba"])
def test_recurrent_layers_in_pieces(kernels, kind):
    part = recurrent_part(kind, *((2, 1, 70, 40) if kind == "delta" else (2, 2, 9, 20)))
    x, there = both(kernels, 45, recurrent_width(part))
    reference = recurrent_pass(REFERENCE, part, REFERENCE.new_states(1, part, 0))
    ours = recurrent_pass(kernels, on_card(part), kernels.new_states(4, part, 3).fill_(torch.nan))

    def padded(x, batch):
        return ours(torch.cat([x, x[:1] * torch.nan]), tiled(batch, 1))[:-1]

    assert_near(in_pieces(padded, there), reference(x, batch_of_states((45, NO_STATE, 0, 0, 0))))


@pytest.mark.parametrize("kind", ["delta", "mamba"])
def test_a_long_span_of_one_repeated_row_leaves_a_state_on_its_way(kernels, kind):
    part = recurrent_part(kind, 2, 1, 20, 9)
    x, there = (each[:1].repeat(71, 1) for each in both(kernels, 1, recurrent_width(part)))
    batch = batch_of_states(
        (1, NO_STATE, 0, 0, 0), (17, NO_STATE, 0, 1, 0), (53, NO_STATE, 0, 2, 0)
    )
    batch.states[40, StateField.TARGET] = 3
    wanted, states = REFERENCE.new_states(4, part, 0), kernels.new_states(4, part, 0)
    got = recurrent_pass(kernels, on_card(part), states)(there, tiled(batch, 0))
    assert_near(got, recurrent_pass(REFERENCE, part, wanted)(x, batch), steps=2)
    assert_near(states.flatten(1), wanted.flatten(1), kernels.dtype, steps=2)


def test_softcap(kernels):
    x, there = both(kernels, 3, 70, deviation=9)
    assert_near(kernels.activate(there, Activation("softcap", False, 5.0)), 5 * (x / 5).tanh())


@pytest.mark.parametrize(("heads", "kv_heads", "size", "half"), [(3, 1, 10, 5), (14, 2, 80, 12)])
def test_rotation_stores_in_its_own_cells_and_padding_in_none(kernels, heads, kv_heads, size, half):
    batch, rotary = batch_of([(5, 9), (1, 30)]), Rotary(torch.randn(30, 2, half), size)
    x, x_there = both(kernels, 8, (heads + kv_heads) * size)
    values, values_there = both(kernels, 8, kv_heads * size)
    cache = torch.ones(kv_heads, 39, 2, size)
    there = cache.to("cuda", kernels.dtype)
    got = kernels.rotate_and_store(x_there, values_there, on_card(rotary), there, tiled(batch, 2))
    assert_near(got[:6], REFERENCE.rotate_and_store(x[:6], values[:6], rotary, cache, batch))
    assert_near(there, cache)


@pytest.mark.parametrize(
    "attention",
    [
        Attention(6, 2, 20, 0.2),
        Attention(2, 1, 20, 0.2, window=20, softcap=1.5),
        Attention(1, 1, 10, 0.3, causal=False, window=2),
        Attention(2, 2, 10, 0.3, causal=False, bias=torch.linspace(-2, 2, 18).view(2, 9)),
        Attention(2, 2, 10, 0.3, bias=torch.linspace(-2, 2, 18).view(2, 9)),
        Attention(1, 1, 160, 0.1, causal=False, cross=True),
        Attention(17, 1, 8, 0.4),
        Attention(2, 1, 8, 0.4, sinks=torch.tensor([5.0, -1])),
        Attention(2, 1, 8, 0.4, window=20, looks_ahead=True),
    ],
    ids=[
        "grouped",
        "capped window",
        "window on both sides",
        "biased encoder",
        "biased decoder",
        "wide cross",
        "many heads",
        "sinks",
        "looking ahead",
    ],
)
def test_attention(kernels, attention):
    tall = [(17, 17)] if attention.heads > 16 else [(17, 17), (67, 90)]
    batch = batch_of([(1, 1), (1, 300), *tall, (3, 129)])
    batch = replace(batch, **{"spans" if attention.cross else "source_spans": batch.spans[:0]})
    rows = len(batch.positions)
    # In each span, all rows but the first two attend to each other.
    ahead = [n - 1 - row if row > 1 else 0 for n in batch.spans[:, 1] for row in range(n)]
    batch = replace(batch, ahead=np.array(ahead, np.int32) if ahead else None)
    x, there = both(kernels, rows + 3, attention.heads * attention.head_size)
    cache = torch.randn(attention.kv_heads, len(batch.table), 2, attention.head_size).to(
        kernels.dtype
    )
    got = kernels.attend(there, cache.cuda(), on_card(attention), tiled(batch, 3))
    assert_near(got[:rows], REFERENCE.attend(x[:rows], cache.float(), attention, batch))


def test_stages_run_on_one_staged_batch(kernels):
    attention, batch = Attention(1, 1, 8, 0.4, False, window=5), batch_of([(18, 18), (3, 3)])

    def twice(kernels, x):
        cache, transfers = kernels.new_cache(21, attention), Transfers(kernels.device)

        def layer(x, batch):
            kernels.store(x, x, cache, batch)
            return kernels.attend(x, cache, attention, batch)

        first, second = kernels.capture_stages([layer, layer])
        staged = kernels.stage(batch, transfers)
        transfers.send()
        return second(first(x, staged), staged)

    x, there = both(kernels, 21, 8)
    assert_near(twice(kernels, there), twice(REFERENCE, x), steps=2)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 5, 3), (2, 20, 1100), (17, 70, 300), (33, 9, 640), (65, 33, 128), (513, 9, 129)],
)
@pytest.mark.parametrize("int8", [False, True])
def test_products(dtype, int8, rows, outputs, inputs):
    kernels = cuda_kernels(dtype, int8)
    (x, there), (residual, residual_there) = (
        both(kernels, rows, inputs),
        both(kernels, rows, outputs),
    )
    for bias in (None, torch.randn(outputs)):
        layer = kernels.pack(torch.randn(outputs, inputs), bias)
        wanted = x @ groups.dense_weight(layer).float().cpu().T
        wanted += 0 if bias is None else layer.bias.float().cpu()
        assert_near(kernels.linear(there, layer), wanted)
        assert_near(kernels.linear(there, layer, residual_there.clone()), wanted + residual)


@pytest.mark.parametrize(
    ("rows", "outputs", "blocks", "kind"),
    [
        (1, 5, 1, "plain"),
        (2, 20, 35, "plain"),
        (17, 70, 9, "rotated"),
        (65, 33, 4, "reordered"),
        (513, 9, 5, "scaled"),
        (3, 70, 5, "MXFP4"),
        (513, 9, 2, "MXFP4"),
    ],
)
def test_int4_products(kernels, rows, outputs, blocks, kind):
    matrix, bias = low_bit_matrix(outputs, blocks, kind), torch.randn(outputs).to(kernels.dtype)
    (x, there), (residual, added) = both(kernels, rows, matrix.inputs), both(kernels, rows, outputs)
    layer, wanted = kernels.pack(matrix, bias), x @ matrix.to_dense().T + bias
    steps = 1.5  # the scales are rounded to the activations' type too
    assert_near(kernels.linear(there, layer), wanted, steps=steps)
    assert_near(kernels.linear(there, layer, added.clone()), wanted + residual, steps=steps)


@pytest.mark.parametrize(
    ("router", "count", "kind", "int8", "rows"),
    [
        *((router, 36, "floats", False, 9) for router in ROUTERS),
        ("top-k then softmax", 3, "floats", False, 200),
        ("top-k then softmax", 3, "floats", True, 70),
        *(("top-k then softmax", 3, kind, False, 5) for kind in ("rotated", "reordered", "MXFP4")),
    ],
)
def test_experts(dtype, router, count, kind, int8, rows):
    kernels, weights = cuda_kernels(dtype, int8), expert_weights(count, kind)
    experts, width = mixture(kernels, *weights, **ROUTERS[router]), weights[0].shape[1]
    (x, there), (residual, added) = both(kernels, rows + 2, width), both(kernels, rows + 2, width)
    there[0], there[-1] = torch.nan, torch.nan  # a row that has failed, and one that pads
    unrounded = [
        [groups.dense_weight(layer.expert(n)).float().cpu() for n in range(count)]
        for layer in (*experts.ups, experts.down)
    ]
    plain = mixture(REFERENCE, weights[0], *unrounded, **ROUTERS[router])
    wanted = REFERENCE.mix_experts(x, plain, None, residual)
    got = kernels.mix_experts(there, experts, tiled(rows_only(rows), 2), added.clone())
    assert_near(got[1:rows], wanted[1:rows], steps=2)
    assert got[0].isnan().all()


def test_each_row_gets_its_own_adapters_update(kernels):
    adapters, updates = [2, 0, 1, 3, 2], random_updates(40, [30, 9, 11], [4, 1, 17])
    (x, there), (y, result) = both(kernels, 5, 40), both(kernels, 5, 50)
    batch = tiled(replace(rows_only(5), adapters=ints(adapters)), 0)
    kernels.add_low_rank(result, there, kernels.pack_updates(updates, 50), batch)
    assert_near(result, with_updates(y, x, adapters, updates))


def test_int8_is_within_half_a_step_of_each_groups_largest_weight():
    weight = torch.randn(3, 300) * torch.tensor([1e-4, 1, 0]).repeat_interleave(128)[:300]
    layer = cuda_kernels("float16", int8=True).pack(weight, None)
    errors = (groups.dense_weight(layer).cpu() - weight).abs().split(128, dim=1)
    for error, group in zip(errors, weight.split(128, dim=1), strict=True):
        assert (error <= group.abs().amax(1, keepdim=True) / 253).all()


def test_logits_are_not_rounded_to_16_bits(kernels):
    (x, there), head = both(kernels, 3, 48), kernels.pack_head(torch.randn(99, 48), torch.randn(99))
    wanted = x @ head.weight.float().cpu().T + head.bias.float().cpu()
    assert_near(kernels.logits(there, head), wanted, torch.float32)
