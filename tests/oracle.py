"""What `transformers` gives, in float32 on the CPU."""

from functools import lru_cache

import pytest
import torch
from transformers import AutoConfig

from tests.tiny import model_class
from tokenmill.models.pretrained import LOADING


@lru_cache(3)
def reference(model):
    config = AutoConfig.from_pretrained(model)
    capped = {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}
    with LOADING:
        return model_class(config).from_pretrained(model, **capped).float().eval()


def generate(model, ids, **options):
    """Each sequence as (generated ids, its score or None)."""
    network = model if isinstance(model, torch.nn.Module) else reference(model)
    prompt = torch.tensor([ids])
    result = network.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        **{"max_new_tokens": 12, "do_sample": False, "num_beams": 1} | options,
        return_dict_in_generate=True,
        output_scores=True,
    )
    ends = options.get("eos_token_id", network.generation_config.eos_token_id)
    ends = [ends] if isinstance(ends, int) else ends
    start = 1 if network.config.is_encoder_decoder else len(ids)
    scores = result.get("sequences_scores")
    sequences = []
    for place, tokens in enumerate(result.sequences[:, start:].tolist()):
        length = next((i + 1 for i, token in enumerate(tokens) if token in ends), len(tokens))
        sequences.append((tokens[:length], None if scores is None else float(scores[place])))
    return sequences


@torch.no_grad()
def logprobs(model, ids, output):
    """[len(output), vocabulary]: the distribution from which each token of `output` came."""
    network = model if isinstance(model, torch.nn.Module) else reference(model)
    if network.config.is_encoder_decoder:
        decoded = torch.tensor([[network.generation_config.decoder_start_token_id, *output[:-1]]])
        logits = network(torch.tensor([ids]), decoder_input_ids=decoded).logits
    else:
        logits = network(torch.tensor([ids + output[:-1]])).logits
    return logits[0, -len(output) :].log_softmax(1)


def assert_same_beams(client, model, ids, **options):
    options = {"early_stopping": False, "num_return_sequences": options["num_beams"]} | options
    ours, theirs = client.details(ids, **options)["sequences"], generate(model, ids, **options)
    assert [beam["token_ids"] for beam in ours] == [tokens for tokens, _ in theirs]
    assert [beam["score"] for beam in ours] == pytest.approx([s for _, s in theirs], abs=1e-3)
