"""Small GPTQ and AWQ checkpoints, each with one that holds the same weights as floats."""

import shutil

import torch

from tests import tiny


def _words(fields, bits, order=None):
    """Pack along the last dimension. `order` names the field that goes in each place of a word."""
    fields = fields.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32).contiguous()


def is_layer(name, weight):
    """Whether quantizers round it. They leave routers, embeddings and the output layer alone."""
    inner = ".layers." in name or ".h." in name
    return inner and weight.dim() == 2 and not name.endswith("gate.weight") and "router" not in name


def write(folder, target, method="gptq", bits=4, group_size=32, desc_act=False, **config):
    """Round each layer of a checkpoint of `tiny`. Returns the folder of what they stand for."""
    floats, rounded = shutil.copytree(folder, target.with_suffix(".floats")), {}
    dice = torch.Generator().manual_seed(0)

    def pack(weights):
        rounded.update(weights)
        for name in [n for n, w in weights.items() if is_layer(n, w)]:
            layer, transposed = name.removesuffix(".weight"), ".h." in name  # as GPT-2 stores them
            weight = weights.pop(name).T if transposed else weights.pop(name)
            outputs, inputs = weight.shape
            group = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
            group = group[torch.randperm(inputs, generator=dice)] if desc_act else group
            shape, top = (int(group.max()) + 1, outputs), 2**bits - 1
            # Of few digits, so that a 4-bit block's offset is exact in float16.
            scales = (torch.randint(64, 128, shape, generator=dice) / 64 / 2**bits).half()
            zeros = torch.randint(top // 3, 2 * top // 3, shape, generator=dice)
            zeros[:, 1] = 0
            codes = (weight.T / scales[group] + zeros[group]).round().clamp(0, top)
            restored = (codes - zeros[group]) * scales[group].float()
            rounded[name] = (restored if transposed else restored.T).contiguous()
            weights[f"{layer}.scales"] = scales
            if method == "awq":
                for key, fields in (("qweight", codes), ("qzeros", zeros)):
                    weights[f"{layer}.{key}"] = _words(fields, 4, [0, 2, 4, 6, 1, 3, 5, 7])
                continue
            ones = _words(torch.ones(shape), bits) * (config.get("checkpoint_format") != "gptq_v2")
            weights[f"{layer}.qweight"] = _words(codes.T, bits).T.contiguous()
            weights[f"{layer}.qzeros"] = _words(zeros, bits) - ones
            weights[f"{layer}.g_idx"] = group.int()
            weights.setdefault(f"{layer}.bias", torch.zeros(outputs).half())
        return weights

    tiny.edit_weights(shutil.copytree(folder, target), pack)
    tiny.edit_weights(floats, lambda _: rounded)
    config |= {"quant_method": method, "bits": bits, "group_size": group_size, "desc_act": desc_act}
    tiny.edit_json(target / "config.json", quantization_config=config)
    return floats
