"""Checkpoints of any shape with random weights, for hosts that can download nothing."""

import random
import string
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_FIRST_WORD = 259  # after three markers and the bytes


def is_encoder(config: Any) -> bool:
    return bool(config.model_type == "bert")


def model_class(config: Any) -> Any:
    if is_encoder(config):
        return transformers.AutoModel
    seq2seq = config.is_encoder_decoder
    return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM


def made_up_pieces(count: int) -> list[str]:
    """Of a byte-level vocabulary."""
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return pieces + [f"Ġw{number}" for number in range(_FIRST_WORD, count)]


def weight_shapes(config: Any) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    return {name: weight.shape for name, weight in model.state_dict().items()}


def save_random(config: Any, folder: Path, device: str = "cpu") -> Path:
    """The weights are drawn on `device`, which for a large model is far quicker on a GPU."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device):
        model = model_class(config).from_config(config, dtype=torch.bfloat16)
    model.cpu().save_pretrained(folder)
    return _with_tokenizer(config, folder)


def save_weightless(config: Any, folder: Path) -> Path:
    """A checkpoint whose file of weights is empty."""
    config.save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return _with_tokenizer(config, folder)


def _with_tokenizer(config: Any, folder: Path) -> Path:
    pieces = made_up_pieces(config.vocab_size)
    core = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=_TEMPLATE,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
    ).save_pretrained(folder)
    return folder


def random_prompts(config: Any, count: int, length: int) -> list[list[int]]:
    prompts: list[list[int]] = np.random.randint(
        _FIRST_WORD, config.vocab_size, (count, length)
    ).tolist()
    return prompts


def random_texts(count: int, length: int) -> list[str]:
    """Each letter is a token."""
    return ["".join(random.choices(string.ascii_letters, k=length)) for _ in range(count)]
