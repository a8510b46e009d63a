"""A server's whole distributions against an oracle's."""

import pytest
import torch

from tests import oracle, tiny
from tests.serving import serve
from tokenmill.errors import StartupError

PROMPT = [tiny.BOS, *range(260, 300), tiny.EOS]


def served(folder, **options):
    return serve(folder, max_batch_prefill_tokens=17, max_top_n_tokens=tiny.VOCABULARY, **options)


def assert_same_logprobs(client, model, tolerance, adapter=None):
    """Over the whole vocabulary, for a prompt in several chunks and then for decode steps."""
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0, "logprobs": tiny.VOCABULARY}
    body |= {"ignore_eos": True, "skip_special_tokens": False, "model": adapter}
    output = client.ids(PROMPT, num_beams=1, max_new_tokens=6, ignore_eos=True, adapter_id=adapter)
    expected = oracle.logprobs(model, PROMPT, output)
    raw = client.ok("/v1/completions", body)["choices"][0]["logprobs"]
    chosen = expected[range(6), output].tolist()
    assert raw["token_logprobs"] == pytest.approx(chosen, abs=tolerance)
    pieces = [client.llm.model.tokenizer.token_text(token) for token in range(300, 400)]
    for position, top in enumerate(raw["top_logprobs"]):
        # The token that starts a seq2seq reply is listed as it reads there, without its space.
        ours = [top[piece] if piece in top else top[piece.lstrip()] for piece in pieces]
        assert ours == pytest.approx(expected[position, 300:].tolist(), abs=tolerance)


def assert_near_on_average(client, model, adapter=None):
    """For a rounded mixture, where a near-tie may send some token to another expert."""
    options = {"decoder_input_details": True, "max_new_tokens": 1, "adapter_id": adapter}
    ours = [token["logprob"] for token in client.details(PROMPT, **options)["prefill"][1:]]
    exact = oracle.logprobs(model, PROMPT[:1], PROMPT[1:])[range(len(ours)), PROMPT[1:]]
    assert (torch.tensor(ours) - exact).abs().median() < 0.06 * exact.std()


def assert_refused(folder, message, **options):
    with pytest.raises(StartupError, match=message), serve(folder, **options):
        pass
