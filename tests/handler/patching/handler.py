"""A seq2seq handler that swaps its model's norms after loading, and searches with beams."""

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer


def swap_norms(module):
    for name, child in module.named_children():
        if isinstance(child, torch.nn.LayerNorm):
            setattr(module, name, torch.nn.RMSNorm(child.normalized_shape))
        else:
            swap_norms(child)


class EndpointHandler:
    def __init__(self, path=""):
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(path)
        swap_norms(self.model)

    def __call__(self, data):
        inputs = self.tokenizer(
            data["inputs"], padding=True, return_tensors="pt", return_token_type_ids=False
        )
        output = self.model.generate(**inputs, num_beams=3, max_new_tokens=10)
        return [{"generated_text": text} for text in self.tokenizer.batch_decode(output)]
