import os
import subprocess
import sys
from dataclasses import replace
from functools import reduce

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.kernels.cases import (
    ROUTERS,
    attend,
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
from tokenmill.kernels.interface import Activation, Attention, Batch, Norm, Rotary
from tokenmill.kernels.low_bit import LAYOUTS
from tokenmill.kernels.recurrent import NO_STATE
from tokenmill.kernels.reference import ACTIVATIONS, ReferenceKernels

pytest.importorskip("numba")
from llvmlite import binding

from tokenmill.kernels.cpu import target
from tokenmill.kernels.cpu.formats import INT8, ROTATED
from tokenmill.kernels.cpu.recorder import CpuKernels

REFERENCE = ReferenceKernels()
CPU, BYTES = CpuKernels(2, INT8), CpuKernels(2, ROTATED)
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for i in range(64)] for j in range(64)])
rows = st.integers(1, 20)
PAST = st.integers(0, 300) | st.integers(950, 1100)  # keys, in up to three partitions


def run(kernels, x, build):
    return kernels.capture(build(kernels))(x, rows_only(len(x))).clone()


def assert_agree(x, build, tolerance=1e-5):
    expected = run(REFERENCE, x, build)
    scale = max(1.0, float(expected.abs().max()))
    torch.testing.assert_close(run(CPU, x, build), expected, atol=tolerance * scale, rtol=0)


@pytest.mark.skipif("EXPECTED_TARGET" not in os.environ, reason="no processor was named")
def test_the_expected_path_is_compiled():
    assert os.environ["EXPECTED_TARGET"] == target.NAME


@given(rows, st.integers(1, 200), st.integers(1, 100), st.booleans())
def test_linear(rows, inputs, outputs, with_bias):
    # Weights that int8 holds exactly leave only the activations' rounding.
    weight = torch.randint(-127, 128, (outputs, inputs)) / 64
    weight[:, ::64] = 127 / 64
    bias = torch.randn(outputs) if with_bias else None

    def build(kernels):
        layer = kernels.pack(weight, bias)
        return lambda x, _: kernels.linear(x[:, :inputs], layer, x[:, inputs:])

    assert_agree(torch.randn(rows, inputs + outputs), build, 5e-4)


def linear_of(weight):
    def build(kernels):
        layer = kernels.pack(weight, None)
        return lambda x, _: kernels.linear(x, layer)

    return build


@given(rows, st.integers(1, 4), st.integers(1, 100))
def test_rotated_products_are_exact_where_both_sides_rotate_to_bytes(rows, groups, outputs):
    def unrotated(count, in_pairs=False):
        whole = torch.randint(-127, 128, (count, groups, 64)).double()
        whole[0], whole[-1], whole[..., 0] = 127, -127, 127
        if in_pairs:
            whole[..., 1::2] = (whole[..., ::2] + whole[..., 1::2]).clamp(-127, 127) - whole[
                ..., ::2
            ]
        scales = 2.0 ** torch.randint(-2, 3, (count, groups, 1))
        return (whole * scales @ HADAMARD.double()).flatten(1)

    x, weight = unrotated(rows, target.IN_PAIRS), unrotated(outputs)
    result, expected = run(BYTES, x.float(), linear_of(weight.float())), x @ weight.T
    assert (result - expected).abs().max() <= 3e-7 * expected.abs().max()


def test_rotated_products_do_not_saturate():
    """These rotate to groups of one number, so every product is the largest that can be."""
    x, weight = torch.eye(64)[:1] * torch.tensor([[1.0], [-1]]), torch.eye(64)[:1]
    assert run(BYTES, x, linear_of(weight)).flatten().tolist() == pytest.approx([1, -1], abs=0.02)


@given(rows, st.integers(1, 200), st.integers(1, 100))
def test_rotated_linear_of_any_shape_and_each_row_as_if_alone(rows, inputs, outputs):
    weight, bias = torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)

    def build(kernels):
        layer = kernels.pack(weight, bias)
        return lambda x, _: kernels.linear(x[:, :inputs], layer, x[:, inputs:])

    result = run(BYTES, x := torch.randn(rows, inputs + outputs), build)
    torch.testing.assert_close(result, run(REFERENCE, x, build), atol=0.06, rtol=0.01)
    assert torch.equal(result[-1:], run(BYTES, x[-1:], build))


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(
    rows, st.integers(1, 5), st.integers(1, 70), st.sampled_from(["plain", "reordered", "scaled"])
)
@example(29, 19, 33, "plain")  # several tiles and a rest, over several chunks
def test_low_bit_products_are_exact_for_bytes_and_alike_alone(layout, rows, groups, outputs, kind):
    matrix = low_bit_matrix(outputs, groups, kind, layout, extreme=True)
    whole = torch.randint(-127, 128, (rows, blocks := matrix.inputs // 32, 32))
    whole[0], whole[-1], whole[..., 0] = 127, -127, 127
    x = (whole * 2.0 ** torch.randint(-2, 3, (rows, blocks, 1))).flatten(1)
    x = x if matrix.order is None else x[:, matrix.order.argsort()]
    dense, result = matrix.to_dense().double(), run(CPU, x, linear_of(matrix))
    assert ((result - x.double() @ dense.T).abs() <= 4e-6 * x.abs().double() @ dense.abs().T).all()
    assert torch.equal(result[:1], run(CPU, x[:1], linear_of(matrix)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_weights_take_their_own_width_and_serve_as_a_table(layout):
    matrix, index = low_bit_matrix(64, 3, layout=layout), torch.tensor([63, 0, 17, 17, 40])
    layer = CPU.pack(matrix, None)
    assert layer.weight.nbytes == 64 * matrix.inputs * LAYOUTS[layout].weight_bytes
    assert torch.equal(CPU.tied_table(layer).index_select(0, index), matrix.to_dense()[index])


@given(rows, st.integers(1, 7), st.integers(1, 100), st.sampled_from(["plain", "rotated"]))
def test_int4_of_any_shape_and_each_row_as_if_alone(rows, blocks, outputs, kind):
    matrix = low_bit_matrix(outputs, blocks, kind)
    x, dense = torch.randn(rows, matrix.inputs), matrix.to_dense()
    result = run(CPU, x, linear_of(matrix))
    assert ((result - x @ dense.T).abs() < 0.04 * dense.norm(dim=1)).all()
    assert torch.equal(result[-1:], run(CPU, x[-1:], linear_of(matrix)))
    torch.testing.assert_close(run(REFERENCE, x, linear_of(matrix)), x @ dense.T)


def mixing(weights, **routing):
    def build(kernels):
        experts, width = mixture(kernels, *weights, **routing), weights[0].shape[1]
        return lambda x, batch: kernels.mix_experts(x[:, :width], experts, batch, x[:, width:])

    return build


@pytest.mark.parametrize(
    ("router", "count", "kind"),
    [
        *((router, 36, "floats") for router in ROUTERS),
        *(("top-k then softmax", 3, kind) for kind in ("rotated", "reordered", "scaled")),
    ],
)
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_experts_and_each_row_as_if_alone(router, count, kind, rows):
    build = mixing(weights := expert_weights(count, kind), **ROUTERS[router])
    x = torch.randn(rows, 2 * weights[0].shape[1])
    expected, residual = run(REFERENCE, x, build), x.chunk(2, dim=1)[1]
    for kernels in (CPU, BYTES):
        result = run(kernels, x, build)
        assert ((result - expected).norm(dim=1) < 0.05 * (expected - residual).norm(dim=1)).all()
        assert torch.equal(result[-1:], run(kernels, x[-1:], build))


@pytest.mark.parametrize("router", ROUTERS)
def test_a_row_that_is_not_finite_spoils_no_other_in_a_mixture(router):
    build, x = mixing(expert_weights(36, "floats"), **ROUTERS[router]), torch.randn(4, 100)
    clean = run(CPU, x, build)
    x[1, 3], x[2, 3] = torch.nan, torch.inf
    result = run(CPU, x, build)
    assert torch.equal(result[::3], clean[::3])
    assert not result[1:3].isfinite().any()


@given(
    adapters=st.lists(st.integers(0, 3), min_size=1, max_size=30),
    inputs=st.integers(1, 150),
    widths=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    ranks=st.lists(st.integers(1, 70), min_size=3, max_size=3),
)
def test_each_row_gets_its_own_adapters_update(adapters, inputs, widths, ranks):
    updates, outputs = random_updates(inputs, widths, ranks), sum(widths)

    def adapt(kernels, both, adapters):
        packed = kernels.pack_updates(updates, outputs)

        def forward(x, batch):
            y = kernels.concatenate(x[:, :1], x[:, 1:outputs])
            kernels.add_low_rank(y, x[:, outputs:], packed, batch)
            return y

        return kernels.capture(forward)(
            both, replace(rows_only(len(both)), adapters=ints(adapters))
        )

    both = torch.randn(len(adapters), outputs + inputs)
    expected = with_updates(both[:, :outputs], both[:, outputs:], adapters, updates)
    torch.testing.assert_close(adapt(REFERENCE, both, adapters), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(result := adapt(CPU, both, adapters), expected, atol=0.08, rtol=0)
    assert torch.equal(result[-1:], adapt(CPU, both[-1:], adapters[-1:]))


def test_an_outlier_does_not_drown_its_group():
    x, weight = torch.randn(4, 64), torch.randn(500, 64)
    x[:, 5], weight[:, 5] = 100, 0
    # Rounded as they are, with steps of 100 / 127, the others would give an error of 1.8.
    assert (run(BYTES, x, linear_of(weight)) - x @ weight.T).std() < 0.9


@pytest.mark.parametrize("kernels", [CPU, BYTES], ids=["int8", "rotated"])
@pytest.mark.parametrize("rows", [24, 29, 193, 400])
def test_a_row_has_the_same_bits_in_any_band_and_pair_of_panels(kernels, rows):
    layer = kernels.pack(torch.randn(280, 130), torch.randn(280))  # the last panel has no partner
    forward = kernels.capture(lambda x, _: kernels.linear(x[:, :130], layer, x[:, 130:]))
    x = torch.randn(rows, 410)
    few = [forward(part, rows_only(len(part))).clone() for part in x.split(7)]
    assert torch.equal(forward(x, rows_only(rows)), torch.cat(few))


@pytest.mark.parametrize("kernels", [CPU, BYTES], ids=["int8", "rotated"])
def test_balancing_keeps_large_inputs_from_magnifying_the_rounding(kernels):
    sizes, weight, bias = torch.ones(100), torch.randn(300, 100), torch.randn(300)
    sizes[::40], sizes[1], weight[:, 2] = 100, 0, 0
    x, weight[:, ::40] = torch.randn(9, 100) * sizes.clamp(min=1), weight[:, ::40] / 100

    def error(layer):
        result = run(kernels, x, lambda k: lambda x, _: k.linear(x, layer))
        return (result - x @ weight.T - bias).norm()

    assert error(kernels.pack_balanced(weight, bias, sizes)) < error(kernels.pack(weight, bias)) / 4


def test_gelu_is_exact_to_a_few_units_in_the_last_place():
    x = torch.cat([torch.linspace(-20, 20, 40_001), torch.tensor([-1e30, 1e30])])[None]
    result = run(CPU, x, lambda k: lambda x, _: k.activate(x, Activation("gelu", False)))
    torch.testing.assert_close(
        result, ACTIVATIONS["gelu"](x.double()).float(), atol=2e-6, rtol=2e-7
    )


def test_linear_cannot_overflow_and_takes_zero_rows():
    x = torch.tensor([[1e6], [-1e6], [0.0]]).expand(3, 256)
    assert_agree(x, linear_of(torch.full((5, 256), -127.0)), 1e-4)


@pytest.mark.parametrize(("kernels", "int4"), [(CPU, False), (BYTES, False), (CPU, True)])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_row_stays_so_and_spoils_no_other(kernels, int4, poison):
    x = torch.randn(3, 96)
    x[1, 33], x[2] = poison, 0
    result = run(kernels, x, linear_of(low_bit_matrix(9, 3) if int4 else torch.randn(9, 96)))
    assert result.isfinite().sum(1).tolist() == [9, 0, 9]


@given(rows, st.integers(1, 3), st.integers(2, 70), st.booleans())
def test_norm(rows, groups, width, centered):
    bias = torch.randn(groups, width) if centered else None
    norm = Norm(torch.randn(groups, width), 1e-3, bias, centered, gain=0.7)
    x = torch.randn(rows, groups * width)
    assert_agree(x, lambda k: lambda x, _: k.norm(x, norm), 1e-4)
    assert_agree(x, lambda k: lambda x, _: k.norm(x, norm, residual=x), 1e-4)


@given(
    rows, st.integers(1, 70), st.sampled_from(["silu", "relu", "gelu", "gelu_tanh"]), st.booleans()
)
def test_activate(rows, width, name, gated):
    x = torch.randn(rows, 2 * width) * torch.logspace(0, 2, rows)[:, None]
    for part in (x, x[:1]):
        assert_agree(part, lambda k: lambda x, _: k.activate(x, Activation(name, gated)))


@given(rows, st.integers(1, 70), st.sampled_from([*ACTIVATIONS]))
def test_gate(rows, width, name):
    x = 9 * torch.randn(rows, 2 * width)
    assert_agree(x, lambda k: lambda x, _: k.gate(x[:, 1:], x[:, :1], name))
    assert_agree(x, lambda k: lambda x, _: k.gate(x[:, width:], x[:, :width], name))


def test_clamped_swiglu():
    activation = Activation("clamped_swiglu", True, 7.0)
    assert_agree(9 * torch.randn(9, 70), lambda k: lambda x, _: k.activate(x, activation))


@example("convolution", 2, 3, 2, 200)  # several tasks for each row
@example("delta", 1, 2, 128, 128)
@given(
    st.sampled_from(["convolution", "plain convolution", "delta", "mamba"]),
    st.integers(1, 2),
    st.integers(1, 3),
    st.integers(1, 35),
    st.integers(1, 70),
)
def test_recurrent_layers_however_they_are_cut(kind, key_heads, group, key_size, value_size):
    part = recurrent_part(kind, key_heads * group, key_heads, key_size, value_size)
    x, whole = torch.randn(45, recurrent_width(part)), batch_of_states((45, NO_STATE, 0, 0, 0))
    reference, ours = (
        recurrent_pass(k, part, k.new_states(4, part, 3).fill_(torch.nan)) for k in (REFERENCE, CPU)
    )
    expected, result = reference(x, whole), ours(x, whole).clone()
    torch.testing.assert_close(in_pieces(reference, x), expected)
    torch.testing.assert_close(result, expected, atol=2e-5 * float(expected.abs().max()), rtol=0)
    assert torch.equal(in_pieces(ours, x), result)


def test_softcap():
    x = torch.randn(9, 70) * torch.logspace(-2, 6, 9)[:, None]
    assert_agree(x, lambda k: lambda x, _: k.activate(x, Activation("softcap", False, 30.0)), 1e-6)


@given(rows, st.integers(1, 4), st.integers(1, 40), st.integers(0, 9))
def test_rotate(rows, heads, half, unturned):
    rotary = Rotary(torch.randn(rows, 2, half), 2 * half + unturned, torch.rand(rows))
    x = torch.randn(rows, heads * rotary.head_size)
    queries = heads // 2 * rotary.head_size
    assert_agree(x, lambda k: lambda x, batch: k.rotate(x, rotary, batch, queries))


@given(
    shapes=st.lists(st.tuples(st.integers(1, 80), PAST), min_size=1, max_size=3),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 5),
    size=st.sampled_from([2, 8, 20, 64, 80, 128]),
    kind=st.sampled_from(["causal", "window", "capped", "sinks", "both ways", "near", "cross"]),
    reach=st.sampled_from([0, 3, 40]),
)
def test_attention(shapes, kv_heads, group, size, kind, reach):
    cross, heads = kind == "cross", kv_heads * group
    attention = Attention(
        heads,
        kv_heads,
        size,
        scale=size**-0.5,
        causal=kind in ("causal", "window", "capped", "sinks"),
        sinks=3 * torch.randn(heads) if kind == "sinks" else None,
        softcap=1.5 * (kind == "capped"),
        cross=cross,
        window=37 * (kind in ("window", "near")),
        bias=torch.randn(heads, 2 * reach + 1) if reach and not cross else None,
    )
    shapes = [(rows, past + (1 if cross else rows)) for rows, past in shapes]
    expected, result = attend(REFERENCE, attention, shapes), attend(CPU, attention, shapes)
    # Values have 8 bits, and so may weights. The more keys, the less of that error is left.
    assert (result - expected).abs().max() < 0.03
    assert (result - expected).norm() < 0.02 * expected.norm() + 0.01


def attending(kernels, attention, keys, values, ahead=None):
    """A function of queries and their spans, over a cache with these keys and values."""
    cache, cells = kernels.new_cache(len(keys), attention), ints(range(len(keys)))
    nothing, width = ints([]).reshape(0, 4), keys.shape[1]

    def store(x, batch):
        kernels.store(x[:, :width], x[:, width:], cache, batch)
        return x

    kernels.capture(store)(torch.cat([keys, values], 1), Batch(*[cells] * 3, nothing, nothing))
    forward = kernels.capture(lambda x, batch: kernels.attend(x, cache, attention, batch))
    batch = Batch(*[cells] * 3, nothing, nothing, ahead=ahead)
    return lambda x, *spans: forward(x, replace(batch, spans=ints(spans))).clone()


@pytest.mark.parametrize("window", [0, 700])
def test_a_query_has_the_same_bits_in_any_span_and_with_any_threads(window):
    attention = Attention(6, 2, 48, 0.4, window=window, sinks=torch.randn(6))
    keys, values, queries = torch.randn(2400, 96), torch.randn(2400, 96), torch.randn(150, 288)
    alone, shared = (attending(k, attention, keys, values) for k in (CpuKernels(1), CPU))
    for end in (300, 1100, 2400):  # each span reaches into a new partition
        one_by_one = [(row, 1, 0, end - 149 + row) for row in range(150)]
        assert torch.equal(shared(queries, *one_by_one), alone(queries, (0, 150, 0, end)))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [0, 1, 65, 300])
@pytest.mark.parametrize("kernels", [CPU, REFERENCE], ids=["cpu", "reference"])
def test_each_key_counts_once_where_it_is_seen(kernels, window, causal):
    # Every key is alike, and value n is marked in column n % 61: a result counts the marks.
    attention, marks = Attention(1, 1, 61, 1.0, causal, window=window), torch.eye(61).repeat(20, 1)
    zeros, distance = torch.zeros(1220, 61), torch.arange(1220) - torch.arange(1220)[:, None]
    seen = ((distance.abs() < (window or 1220)) & (distance <= (0 if causal else 1220))).float()
    result = attending(kernels, attention, zeros, marks)(zeros, (0, 1220, 0, 1220))
    assert (result * seen.sum(1, keepdim=True) - seen @ marks).abs().max() < 0.1


@pytest.mark.parametrize("window", [0, 100])
@pytest.mark.parametrize("looks_ahead", [True, False])
@pytest.mark.parametrize("kernels", [CPU, REFERENCE], ids=["cpu", "reference"])
def test_a_pictures_rows_see_each_other(kernels, looks_ahead, window):
    attention = Attention(2, 1, 61, 1.0, window=window, looks_ahead=looks_ahead)
    marks, zeros, places = torch.eye(61).repeat(20, 1), torch.zeros(1220, 61), torch.arange(1220)
    last = places.clone()
    for start, end in ((3, 9), (9, 11), (120, 600), (1000, 1220)):  # across blocks and partitions
        last[start:end] = end - 1
    seen = (places <= (last if looks_ahead else places)[:, None]) & (
        places > places[:, None] - (window or 1220)
    )
    forward = attending(kernels, attention, zeros, marks, ints((last - places)[5:].tolist()))
    result = forward(zeros[5:].repeat(1, 2), (0, 695, 0, 700), (695, 520, 0, 1220))
    seen = seen[5:].float()
    assert (result * seen.sum(1, keepdim=True) - (seen @ marks).repeat(1, 2)).abs().max() < 0.1


def test_stages_hand_on_their_results_in_one_arena():
    norm, batch = Norm(torch.randn(1, 40), 1e-5), rows_only(9)
    stages = [
        lambda x, _: CPU.activate(CPU.norm(x, norm), Activation("gelu", False)),
        lambda x, _: CPU.norm(CPU.norm(x, norm), norm, residual=x),  # reads its input to the end
        lambda x, _: reduce(CPU.concatenate, [x] * 9),  # outgrows the arena
        lambda x, _: CPU.gate(x[:, :40], x[:, 40:80]),
    ]
    shared, x = CPU.capture_stages(stages), torch.randn(9, 40)
    expected = reduce(lambda x, stage: CPU.capture(stage)(x, batch), stages, x)
    for _ in range(2):
        assert torch.equal(reduce(lambda x, stage: stage(x, batch), shared, x), expected)
    first = shared[0](x, batch)
    assert shared[0](first, batch).data_ptr() == first.data_ptr()


def test_a_large_bias_of_the_keys_does_not_drown_them():
    # As in Qwen2's first layer. The bias changes no weight, but would set the step of 8-bit keys.
    attention, keys, values = Attention(1, 1, 64, 1 / 8), torch.randn(200, 64), torch.randn(200, 64)
    queries, span = torch.randn(20, 64), (0, 20, 0, 200)
    expected = attending(REFERENCE, attention, keys, values)(queries, span)
    keys[:, 7] += 400
    result = attending(CPU, attention, keys, values)(queries, span)
    assert (result - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_key_value_or_query_that_is_not_finite_reaches_the_result(part, poison):
    keys, values, queries = parts = torch.randn(3, 300, 32)
    parts[part, 5, 3] = poison
    result = attending(CPU, Attention(1, 1, 32, 0.2), keys, values)(queries[5:6], (0, 1, 0, 300))
    assert not result.isfinite().any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "processor", "features"),
    [
        ("portable", "generic", ""),
        ("AVX2", "haswell", "+avx2,+fma"),
        ("AVX-512", "skylake-avx512", "+avx2,+fma,+avx512f,+avx512bw"),
        ("AVX-VNNI", "haswell", "+avx2,+fma,+avxvnni"),
    ],
)
def test_on_other_processors(name, processor, features):
    present = binding.get_host_cpu_features().flatten().split(",")
    if not {*features.split(",")} <= {*present, ""}:
        pytest.skip(f"this processor cannot run {name}")
    chosen = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features, "EXPECTED_TARGET": name}
    files = [__file__, "tests/kernels/test_packing.py", "tests/runtime"]
    command = [sys.executable, "-m", "pytest", *files, "-m", "not slow"]
    result = subprocess.run(command, env=os.environ | chosen, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_a_processor_with_avx_vnni_alone_gets_its_own_encoding():
    if target.ARM:
        pytest.skip("Numba compiles for one architecture")
    program = (
        "import numba; from tokenmill.kernels.cpu.products import emitted\n"
        "tile = numba.njit('(int64,)')(lambda n: emitted('rotated int8', (n, n, n, n, n, n, n)))\n"
        "print(*tile.inspect_asm().values())"
    )
    chosen = {"NUMBA_CPU_NAME": "alderlake", "NUMBA_CPU_FEATURES": "+avx2,+fma,+avxvnni"}
    code = subprocess.check_output([sys.executable, "-c", program], env=os.environ | chosen)
    assert b"{vex}\tvpdpbusd" in code
    assert b"zmm" not in code
