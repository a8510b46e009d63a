"""Small random checkpoints with eyes, pictures for them, and what transformers makes of both."""

import base64
import copy
import io
import json
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from tests import tiny
from tokenmill.models.pretrained import LOADING

REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE, OPEN, CLOSE = range(tiny.VOCABULARY, tiny.VOCABULARY + 3)
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_MARKERS = ["<image>", "<open>", "<close>", "[IMG_BREAK]", "[IMG_END]", "<global-img>", *_TILES]
_MARKERS += ["<fake_token_around_image>", "<end_of_utterance>"]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %} {{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKUP{% else %} {{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_WORDS = {"vocab_size": tiny.VOCABULARY + 24, "max_position_embeddings": 2048}
_EYE = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2}
_EYE |= {"num_attention_heads": 2}
_SIGLIP = _EYE | {"image_size": 16, "patch_size": 4}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_GRID = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE}
_QWEN_EYE = {"depth": 3, "hidden_size": 16, "intermediate_size": 20, "num_heads": 2}
_QWEN_EYE |= {"patch_size": 4, "num_position_embeddings": 16, "out_hidden_size": tiny.WIDTH}
_QWEN_SIZES = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
_GEMMA4 = {"image_token_id": IMAGE, "boi_token_id": OPEN, "eoi_token_id": CLOSE}
_GEMMA4_EYE = _EYE | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
_GEMMA4_EYE |= {"position_embedding_size": 256, "use_clipped_linears": True, "standardize": True}
_GEMMA4_SIZES = {"patch_size": 2, "max_soft_tokens": 70}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_IDEFICS = {"image_token_id": IMAGE, "scale_factor": 2, "vision_config": _SIGLIP}
_IDEFICS_SIZES = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}


def _text(variant, **changes):
    kind, sizes = tiny.VARIANTS[variant]
    return {"text_config": tiny._COMMON | sizes | {"model_type": kind} | _WORDS | changes}


def _qwen(variant, kind, **changes):
    eye = _QWEN_EYE | ({"deepstack_visual_indexes": [0, 1]} if "vl" in kind else {})
    grid = _GRID | ({} if "vl" in kind else {"partial_rotary_factor": 0.75})
    text = _text(variant, model_type=f"{kind}_text", rope_parameters=grid, **changes)
    return kind, _QWEN | text | {"vision_config": eye}, "Qwen2VL", _QWEN_SIZES


# The model type, its config, and its image processor with the settings for that.
VARIANTS = {
    "idefics3": ("idefics3", _IDEFICS | _text("llama"), "Idefics3", _IDEFICS_SIZES),
    "smolvlm": ("smolvlm", _IDEFICS | _text("llama"), "SmolVLM", _IDEFICS_SIZES),
    "gemma3": (
        "gemma3",
        {"image_token_index": IMAGE, "boi_token_index": OPEN, "eoi_token_index": CLOSE}
        | {"vision_config": _SIGLIP | {"image_size": 32}, "mm_tokens_per_image": 16}
        | _text("gemma3"),
        "Gemma3",
        {"size": {"height": 32, "width": 32}},
    ),
    "gemma4": (
        "gemma4",
        _GEMMA4 | {"vision_config": _GEMMA4_EYE} | _text("gemma4", **_BOTH_WAYS, sliding_window=40),
        "Gemma4",
        _GEMMA4_SIZES,
    ),
    "gemma4_e": (
        "gemma4",
        _GEMMA4
        | {"vision_config": _GEMMA4_EYE}
        | _text("gemma4_e", vocab_size_per_layer_input=_WORDS["vocab_size"]),
        "Gemma4",
        _GEMMA4_SIZES,
    ),
    "gemma4_unified": (
        "gemma4_unified",
        _GEMMA4
        | {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}}
        | _text("gemma4", **_BOTH_WAYS),
        "Gemma4",
        _GEMMA4_SIZES,
    ),
    "qwen3_5": _qwen("qwen3_5", "qwen3_5"),
    "qwen3_5_moe": _qwen("qwen3_5_moe", "qwen3_5_moe"),
    "qwen3_vl": _qwen("qwen3", "qwen3_vl", num_hidden_layers=3),
    "qwen3_vl_moe": _qwen("qwen3_moe", "qwen3_vl_moe", num_experts=6, mlp_only_layers=[1]),
    "mistral3": (
        "mistral3",
        {"image_token_index": IMAGE, "vision_config": _SIGLIP | {"image_size": 64, "head_dim": 8}}
        | _text("ministral3"),
        "Pixtral",
        {"size": {"longest_edge": 64}, "patch_size": {"height": 4, "width": 4}},
    ),
}


def save(variant, folder):
    kind, sizes, processor, settings = copy.deepcopy(VARIANTS[variant])
    if kind == "mistral3":
        sizes["vision_config"]["model_type"] = "pixtral"
    config = transformers.AutoConfig.for_model(kind, **tiny._COMMON | sizes)
    torch.manual_seed(0)
    with LOADING:
        model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.randomize(model)
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            buffer.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
    for name, weight in model.named_parameters():
        if "gemma4" in kind and name.endswith("q_norm.weight"):  # which is all of attention's scale
            weight.data *= 0.25
    model.save_pretrained(folder)
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(_MARKERS, special_tokens=True)
    markup = {"Qwen2VL": "<open><image><close>", "Gemma3": "<open>"}.get(processor, "<image>")
    tokenizer.chat_template = _TEMPLATE.replace("MARKUP", markup)
    tokenizer.save_pretrained(folder)
    settings |= {"image_processor_type": f"{processor}ImageProcessor"} | _HALVES
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def picture(seed=0, size=(52, 37)):
    """Smooth random colours."""
    colours = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def sign(word, colour, size):
    image = Image.new("RGB", size, colour)
    font = ImageFont.load_default(size[1] // 3)
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), word, "black", font, "mm")
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def turn(*contents, role="user"):
    """A message in OpenAI's form, of texts, PIL images and files' bytes."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": data_url(each)}}
        for each in contents
    ]
    return {"role": role, "content": parts}


@lru_cache(2)
def reference(folder):
    with LOADING:
        return transformers.AutoModelForImageTextToText.from_pretrained(folder).float().eval()


def their_inputs(folder, *contents, **options):
    """What transformers' model is given for a user's turn of these texts and PIL images."""
    config = reference(folder).config
    images = [each for each in contents if not isinstance(each, str)]
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"}
        for each in contents
    ]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False
    )
    inputs, texts = _processed(folder, config, images, options)
    first, *rest = text.split("<open>" if config.model_type == "gemma3" else "<image>")
    text = first + "".join(map("".join, zip(texts, rest, strict=True)))
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    kinds = {"gemma3": "token_type_ids"}.get(config.model_type, "mm_token_type_ids")
    if config.model_type.startswith(("gemma", "qwen")):
        inputs[kinds] = (ids == IMAGE).long()
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **inputs}


def _processed(folder, config, images, options):
    """The pictures' tensors and texts. Most whole processors cannot be made without torchvision."""
    saved_as = json.loads((folder / "preprocessor_config.json").read_text())
    kind = saved_as["image_processor_type"].removesuffix("ImageProcessor")
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(folder)
    own = SimpleNamespace(
        image_processor=processor,
        image_token="<image>",
        boi_token="<open>",
        eoi_token="<close>",
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        image_seq_len=4,
        full_image_sequence=f"\n\n<open>{'<image>' * 16}<close>\n\n",
    )
    if kind in ("Idefics3", "SmolVLM"):
        kind, images, options = "Idefics3", [images], options | {"return_row_col_info": True}
    elif config.model_type == "gemma4_unified":
        options = options | {"patch_size": 6, "pooling_kernel_size": 1}
    elif kind == "Pixtral":
        options = options | {"patch_size": 8}
    inputs = dict(processor(images, return_tensors="pt", **options))
    if kind == "Pixtral":
        inputs["image_sizes"] = sizes = torch.as_tensor(inputs["image_sizes"])
        grids = (sizes // 8).tolist()
        texts = [("<image>" * n + "[IMG_BREAK]") * (rows - 1) + "<image>" * n for rows, n in grids]
        return inputs, [f"{each}[IMG_END]" for each in texts]
    whole = getattr(transformers, f"{'Qwen3VL' if kind == 'Qwen2VL' else kind}Processor")
    count = len(images[0] if kind == "Idefics3" else images)
    texts = [whole.replace_image_token(own, inputs, place) for place in range(count)]
    for name in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(name, None)
    return inputs, texts


def their_reply(model, inputs, **options):
    """The best sequence's ids, and for a greedy one their log-probabilities."""
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False} | options
    if model.config.model_type == "gemma4_unified":
        # Only with this cache does it use Gemma 4's mask. Otherwise it takes Gemma 3's by mistake.
        options |= {"cache_implementation": "static", "disable_compile": True}
    result = model.generate(**inputs, **options, return_dict_in_generate=True, output_scores=True)
    ids = result.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    pairs = zip(result.scores, ids, strict=False)
    return ids, [float(scores[0].log_softmax(0)[token]) for scores, token in pairs]
