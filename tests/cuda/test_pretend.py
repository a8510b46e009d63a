"""The pretend device refuses what a GPU refuses, and counts what a GPU would be asked to do."""

from types import SimpleNamespace

import pytest
import torch

from tokenmill.kernels.interface import Activation

pytestmark = pytest.mark.pretend


def activate(x):
    from tokenmill.kernels.cuda.rows import activate

    return activate(x, Activation("relu", gated=False))


def test_it_computes_and_refuses_to_mix_devices(card):
    card()
    x = torch.arange(6.0).view(2, 3).cuda()
    assert (str(x.device), (x @ x.T + 1).tolist()) == ("cuda:0", [[6, 15], [15, 51]])
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(ValueError, match="cpu tensor"):
        activate(torch.ones(2, 2))


def test_new_memory_is_poisoned(card):
    card()
    x = torch.empty(4, device="cuda")
    assert x.isnan().all()
    assert x.new_empty(3, dtype=torch.int32).min() > 1 << 29


@pytest.mark.parametrize(
    ("work", "counts"),
    [
        (lambda x: x[1:].view(-1, 1), {}),
        (lambda x: activate((x + 1)[None]), {"eager": 2}),
        (lambda x: x.tolist(), {"read-backs": 1}),
        (lambda x: float(x[0]), {"read-backs": 1}),
        (lambda x: x[x > 0], {"eager": 2, "read-backs": 1}),
        (lambda x: x[torch.tensor([0])], {"eager": 1, "uploads": 1, "blocking uploads": 1}),
        (
            lambda x: x.copy_(torch.ones(4), non_blocking=True),
            {"uploads": 1, "blocking uploads": 1},
        ),
        (lambda x: torch.empty(4, pin_memory=True).to("cuda", non_blocking=True), {"uploads": 1}),
    ],
)
def test_it_counts_launches_and_transfers_even_hidden_ones(card, work, counts):
    device, x = card(), torch.ones(4).cuda()
    device.counts.clear()
    work(x)
    assert device.counts == counts


def test_a_result_that_is_read_too_early_is_nan(card):
    card()
    x, host = torch.ones(2).cuda(), torch.empty(2, pin_memory=True)
    host.copy_(x, non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    x += 1  # after the copy, in the card's own order
    assert host.isnan().all()
    event.synchronize()
    assert host.tolist() == [1, 1]


def test_rewriting_a_buffer_that_is_being_sent_fails_the_test(card):
    card()
    host = torch.empty(2, pin_memory=True).fill_(1)
    host.to("cuda", non_blocking=True)
    torch.cuda.synchronize()
    host.fill_(2).to("cuda", non_blocking=True)
    host.fill_(3)
    with pytest.raises(pytest.fail.Exception, match="rewrote a buffer"):
        torch.cuda.synchronize()


def test_steps_queue_up_while_the_host_goes_on(card, monkeypatch):
    now = [0.0]
    clock = SimpleNamespace(perf_counter=lambda: now[0], sleep=lambda s: now.append(now.pop() + s))
    monkeypatch.setattr("tests.cuda.pretend.card.time", clock)
    stream = card(step_ms=8).stream
    stream.run_step()
    event = torch.cuda.current_stream().record_event()
    stream.run_step()
    assert now == [0]
    event.synchronize()
    assert (now, torch.cuda.utilization()) == ([0.008], 100)
    now[0] += 0.032
    assert torch.cuda.utilization() == 25


def test_memory_is_limited_and_stays_reserved_until_the_cache_is_emptied(card):
    card(computes=False, gigabytes=10)
    x = torch.empty(6 * 10**9, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        x.clone()
    del x
    assert torch.cuda.mem_get_info()[0] == 4 * 10**9
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == 10 * 10**9


def test_a_graph_runs_only_when_replayed_and_reads_the_buffers_that_it_captured(card):
    device, x, graph = card(), torch.ones(1, 2).cuda(), torch.cuda.CUDAGraph()
    captured = x
    with torch.cuda.graph(graph):
        y = activate(x * 2)
    assert y.isnan().all()
    x = x + 100
    captured[0, 1:].fill_(-3)
    graph.replay()
    assert (y.tolist(), device.counts["graphed"]) == ([[2, 0]], 2)


@pytest.mark.parametrize("work", [torch.Tensor.cpu, lambda x: activate(x[None])])
def test_a_capture_allows_no_transfer_and_no_compilation(card, work):
    card(computes=False)
    x = torch.ones(2).cuda()
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        work(x)


def test_a_graphs_scratch_memory_stays_taken(card):
    device, graph = card(computes=False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(10**6, device="cuda")
    assert device.used == 4 * 10**6
    del graph
    assert device.used == 0


def test_a_kernel_is_compiled_again_for_a_less_aligned_pointer(card):
    device, x = card(computes=False), torch.ones(2, 32).cuda()
    for start in (0, 4, 1):
        activate(x[:, start : start + 16])
    assert device.counts["compilations"] == 2


def test_a_kernel_with_too_few_registers_is_seen_to_spill(card):
    from tests.cuda.pretend.kernels import spilled_bytes
    from tokenmill.kernels.cuda.rows import norm_kernel

    device, x = card(computes=False), torch.ones(1, 16384).cuda()
    for warps in (16, 1):
        sizes = 16, 16, 1, 0.1, 1.0, 1, 16384, True, 1, 16384
        norm_kernel[(1,)](x, x, None, None, x, *sizes, num_warps=warps)
    assert [bool(spilled_bytes(kernel)) for kernel in device.compiled.values()] == [False, True]


def test_a_dead_card_fails_everything(card):
    device, x = card(), torch.ones(2).cuda()
    device.dead = True
    for work in (x.cpu, x.exp, lambda: torch.empty(1, device="cuda")):
        with pytest.raises(RuntimeError, match="CUDA error"):
            work()
