"""The vector memory against a slow, plain version on transformers and autograd."""

import pathlib

import numpy as np
import pytest
import torch
from safetensors.torch import load

from tests import oracle, tiny
from tokenmill.errors import StartupError
from tokenmill.memory.store import Address

SIZE, RATES = 6, {"update_alpha": 0.2, "surprise_momentum": 0.8, "surprise_lr": 0.05}


def plain_turn(folder, ids, rule, matrix, momentum):
    network = oracle.reference(folder)
    embed = network.get_input_embeddings()

    def read(matrix, query):
        return (matrix @ query / tiny.WIDTH**0.5).softmax(0) @ matrix

    first, ids, output = read(matrix, embed(torch.tensor(ids[-1]))).detach(), list(ids), []
    for _ in range(8):
        with torch.no_grad():
            x = torch.cat([first[None], embed(torch.tensor(ids))])
            result = network(inputs_embeds=x[None], output_hidden_states=True)
        hidden, query = result.hidden_states[-1][0, -1], x[-1]
        if rule == "ema":
            matrix = (1 - RATES["update_alpha"]) * matrix + RATES["update_alpha"] * hidden
        else:
            leaf = matrix.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(
                torch.nn.functional.mse_loss(read(leaf, query), hidden), leaf
            )
            momentum = RATES["surprise_momentum"] * momentum - RATES["surprise_lr"] * gradient
            matrix = matrix + momentum
        output.append(int(result.logits[0, -1].argmax()))
        ids.append(output[-1])
    return output, matrix, momentum


def memory_checkpoint(variant, folder):
    tiny.save(variant, folder)
    tiny.edit_json(folder / "config.json", memory_size=SIZE, **RATES)
    matrix, momentum = 3 * torch.randn(SIZE, tiny.WIDTH), 1e-3 * torch.randn(SIZE, tiny.WIDTH)
    torch.save(torch.nn.Parameter(matrix), folder / "memory_buffer.pt")
    torch.save({"state": momentum}, folder / "surprise_state.pt")
    return matrix, momentum


def assert_relatively_close(ours, expected):
    assert (ours - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("rule", ["ema", "surprise"])
@pytest.mark.parametrize("variant", ["llama", "gemma", "gpt_neo"])
def test_two_turns_equal_the_plain_version(start, tmp_path, variant, rule):
    folder = tmp_path / "model"
    matrix, momentum = memory_checkpoint(variant, folder)
    options = {"quantize": "none", "memory_max_norm": 0}
    with start(model=folder, backend="auto", **options) as client:
        for ids in ([1, 270, 280] * 3, [1, 300]):
            before = matrix
            output, matrix, momentum = plain_turn(folder, ids, rule, matrix, momentum)
            request = {
                "memory_id": "a",
                "update_rule": rule,
                "do_sample": False,
                "ignore_eos": True,
            }
            assert client.ids(ids, max_new_tokens=8, **request) == output
            stored = load(client.get("/memories/a/state").content)
            assert_relatively_close(stored["memory"] - before, matrix - before)
            assert_relatively_close(stored["momentum"], momentum)


def test_a_checkpoint_with_a_matrix_learns_by_ema(start, tmp_path):
    memory_checkpoint("llama", tmp_path)
    with start(model=tmp_path) as client:
        assert client.details("a", memory_id="a")["memory"]["update_rule"] == "ema"


def test_the_vector_is_capped(start, checkpoint):
    norms = oracle.reference(checkpoint("mistral")).get_input_embeddings().weight.norm(dim=1)
    with start(memory_max_norm=0.5) as client:
        client.generate("a", memory_id="a", update_rule="ema")
        memories = client.llm.memories
        state = memories.store.read(Address("", "a")).learned.state
    vector = memories.matrix.read(state, memories.matrix.embed([5]))
    assert np.linalg.norm(vector) == pytest.approx(0.5 * norms.mean().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.zeros(SIZE, 3), r"memory_buffer.pt is \[6, 3\]"),
        (pathlib.PurePosixPath("x"), "memory_buffer.pt is not plain tensors"),
        ({"a": torch.zeros(1), "b": torch.zeros(1)}, "memory_buffer.pt must hold"),
        (torch.full((SIZE, tiny.WIDTH), torch.nan), "not finite"),
    ],
)
def test_a_bad_state_file_stops_the_start(start, tmp_path, content, message):
    memory_checkpoint("llama", tmp_path)
    torch.save(content, tmp_path / "memory_buffer.pt")
    with pytest.raises(StartupError, match=message), start(model=tmp_path):
        pass
