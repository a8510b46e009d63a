"""Random LoRA adapters, made and saved by PEFT."""

import warnings

import peft
import torch

from tests import oracle


def save(model, folder, seed=0, **config):
    """Save an adapter for a checkpoint. Returns PEFT's own model with it, as an oracle."""
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about tied weights and GPT-2's layers
        adapted = peft.get_peft_model(
            oracle.reference.__wrapped__(model), peft.LoraConfig(**config)
        )
        for name, weight in adapted.named_parameters():
            if "lora_" in name:
                weight.data = 0.15 * torch.randn_like(weight)
        adapted.save_pretrained(folder)
    return adapted.get_base_model().eval()
