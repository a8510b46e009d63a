"""A causal handler with a memory of its own, written as such handlers are."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .recent import RecentStates


class EndpointHandler:
    def __init__(self, path=""):
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = AutoModelForCausalLM.from_pretrained(path)
        self.memory = RecentStates(self.model.config.hidden_size)

    @torch.no_grad()
    def __call__(self, data):
        ids = self.tokenizer(data.pop("inputs"), return_tensors="pt").input_ids
        vectors = torch.cat([self.memory.vector, self.model.get_input_embeddings()(ids)], dim=1)
        options = {"max_new_tokens": 8} | data.get("parameters", {})
        output = self.model.generate(inputs_embeds=vectors, **options)
        self.memory.update(self.model.model(inputs_embeds=vectors).last_hidden_state)
        return [{"generated_text": self.tokenizer.decode(output[0]), "ids": output[0].numpy()}]
