"""The checks that refuse a model from its config, before its weights are downloaded."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import torch
import transformers

from ..contracts import Task
from ..errors import StartupError, UnsupportedModelError
from ..models.checkpoint import SERVED, Checkpoint, Preview
from ..models.families import family_of, text_config
from ..models.files import read_json
from ..models.recipe import KINDS, SETTINGS, read_recipe, task_of
from .devices import choose_device, require_room
from .registry import BUILT_IN, backend_class

if TYPE_CHECKING:
    from ..settings import Settings

USED_SHARE = 0.8  # of the stored weights, at least: a vision tower, say, may never load
_FOR_GENERATING = ("draft_model_id", "lora_adapters", "prefix_cache_dir", "max_batch_total_tokens")
# Heads that write no text, on bodies that could.
_OTHER_HEAD = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice|MaskedLM)$")
_BARE = re.compile(r"((?<!LMHead)Model|MaskedLM|PreTraining)$")
_MEDIA = {
    "a speech or audio model": {"sampling_rate", "feature_size"},
    "a vision model": {"image_processor_type", "image_mean", "do_resize"},
}


def require_support(preview: Preview, settings: Settings) -> None:
    """Refuse a MODEL_ID that BACKEND cannot run. A plug-in judges the config by itself."""
    name, checkpoint = settings.backend, preview.checkpoint
    _require_settings(preview, settings)
    if is_encoder(checkpoint, settings):
        for setting in _FOR_GENERATING:
            if getattr(settings, setting):
                raise StartupError(
                    f"{preview.name} generates nothing; leave {setting.upper()} unset"
                )
        return _require_encoder(preview, settings)
    if name not in ("auto", *BUILT_IN):
        return
    if name == "memory" and checkpoint:
        require_causal(checkpoint)
    if checkpoint and not _has_own_network(checkpoint, name):
        from ..models.pretrained import require_quantizer
        from .transformers import refuse_quantize

        _require_language_model(checkpoint)
        require_quantizer(checkpoint)
        refuse_quantize(settings)
        require_room_for(preview, settings, on_transformers=True)
    elif name != "neuron":
        require_room_for(preview, settings)


def is_encoder(checkpoint: Checkpoint | None, settings: Settings) -> bool:
    """Whether MODEL_ID is to embed or rerank. Any other BACKEND is a wish to generate."""
    if not checkpoint or checkpoint.gguf_file or settings.backend not in ("auto", "transformers"):
        return False
    return task_of(checkpoint.folder) != "generate"


def require_causal(checkpoint: Checkpoint) -> None:
    if checkpoint.config.is_encoder_decoder:
        raise StartupError("the memory backend needs a causal model; use BACKEND=seq2seq")


def _require_encoder(preview: Preview, settings: Settings, with_head: bool = True) -> None:
    """Refuse what cannot run of an embedding model or a reranker, before it is downloaded."""
    from ..models.pooling import pooler_of
    from ..models.sources import Weights
    from .encoder import own_family

    checkpoint = preview.checkpoint
    assert checkpoint
    config, recipe = checkpoint.config, read_recipe(checkpoint.folder, checkpoint.name)
    if (
        "AutoModel" in (getattr(config, "auto_map", None) or {})
        and not checkpoint.trust_remote_code
    ):
        raise StartupError.untrusted(preview.name)
    scores = with_head and task_of(checkpoint.folder) == "rerank"
    if scores and not recipe.modules and config.num_labels != 1:
        raise refusal(checkpoint, f"a classifier with {config.num_labels} labels, and no reranker")
    if recipe.modules and recipe.modules[0].kind != "LogitScore":  # which needs the model's head
        pooler_of(recipe, text_config(config), Weights({}))
    try:
        own_family(checkpoint, recipe, settings)
    except UnsupportedModelError:
        from .transformers import refuse_quantize

        refuse_quantize(settings)
        return require_room_for(preview, settings, on_transformers=True)
    require_room_for(preview, settings)


def require_task(preview: Preview, task: Task | None, settings: Settings) -> None:
    """With no task, only the model's hidden states are wanted, so any encoder will do."""
    if not preview.checkpoint or preview.is_gguf:
        raise StartupError(
            f"{preview.name} is a GGUF file; name the model's safetensors repository"
        )
    found = task_of(preview.checkpoint.folder)
    if task is None:
        if found not in SETTINGS:
            raise StartupError(f"{preview.name} is no text encoder")
        return _require_encoder(preview, settings, with_head=False)
    if found in SETTINGS and found != task:
        raise StartupError(f"{preview.name} is no {KINDS[task]}; it belongs in {SETTINGS[found]}")
    if found != task:  # named for embedding, any bare text model will do
        classes = preview.checkpoint.config.architectures or ["Model"]
        if task == "rerank" or not _BARE.search(classes[0]):
            raise StartupError(
                f"{preview.name} is no {KINDS[task]} ({classes[0]}), and has no "
                "sentence-transformers files that would make it one"
            )
        preview.checkpoint.load_tokenizer()  # which a model of pictures or sound lacks
    _require_encoder(preview, settings)


def require_room_for(preview: Preview, settings: Settings, on_transformers: bool = False) -> None:
    """Refuse to download weights that plainly cannot fit. The loader counts more exactly."""
    if not preview.weights:
        return
    device, dtype = choose_device(settings)
    if device.type == "cuda" and torch.cuda.device_count() > 1:  # it may be spread
        return
    in_int8 = device.type == "cpu" and settings.quantize != "none" and not on_transformers
    if settings.quantize == "int4":
        each = 0.5
    elif in_int8 or settings.quantize == "int8" or preview.is_gguf or preview.quantization:
        each = 1
    else:
        each = dtype.itemsize
    remedies = "one of our own families" if on_transformers else "fewer bits with QUANTIZE=int4"
    require_room(USED_SHARE * preview.weights * each, device, remedies)


def _require_settings(preview: Preview, settings: Settings) -> None:
    name, checkpoint = settings.backend, preview.checkpoint
    if name != "auto":  # whose choices take all of these
        backend = backend_class(name)
        if preview.is_gguf and not backend.takes_gguf:
            raise StartupError(f"the {name} backend reads no GGUF files; leave BACKEND unset")
        if (settings.lora_adapters or (checkpoint and checkpoint.adapter)) and (
            not backend.takes_adapters
        ):
            raise StartupError(
                f"the {name} backend takes no LoRA adapters; merge one into the model"
            )
    method = preview.quantization.get("quant_method")
    if settings.quantize in ("gptq", "awq") and settings.quantize != method:
        raise StartupError(
            f"{preview.name} is not quantized with {settings.quantize}; leave QUANTIZE unset, or "
            "use int4 or int8 to quantize it while it loads"
        )
    names = {*settings.served_model_name, settings.model_id or preview.name}
    if clashes := settings.lora_adapters.keys() & names:
        raise StartupError(f"LORA_ADAPTERS has {min(clashes)}, which is the model's own name")


def _has_own_network(checkpoint: Checkpoint, backend: str) -> bool:
    """False leaves the model to transformers. A backend that cannot do so refuses it here."""
    config = checkpoint.config
    if backend == "transformers":
        return False
    try:
        if backend == "neuron":
            from .neuron.plan import check_config

            check_config(config)
        else:
            wanted = {"decoder": False, "seq2seq": True}.get(backend, config.is_encoder_decoder)
            family_of(config, wanted)
    except UnsupportedModelError as reason:
        if checkpoint.gguf_file:
            raise
        if backend in ("auto", "memory"):
            return False
        _require_language_model(checkpoint)
        raise UnsupportedModelError(
            f"the {backend} backend cannot run {checkpoint.name}: {reason}; leave BACKEND unset"
        ) from reason
    _require_text_head(checkpoint)
    return True


def _require_language_model(checkpoint: Checkpoint) -> None:
    """Refuse what transformers has no generating class for, unless the model brings one."""
    config = checkpoint.config
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    brings_one = kind in (getattr(config, "auto_map", None) or {})
    if brings_one and checkpoint.trust_remote_code:
        return
    known = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder
        else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    if type(config) in known:
        _require_text_head(checkpoint)
    elif brings_one:
        raise StartupError.untrusted(checkpoint.name)
    else:
        inputs = read_json(checkpoint.folder / "preprocessor_config.json").keys()
        media = (what for what, keys in _MEDIA.items() if keys & inputs)
        raise refusal(checkpoint, next(media, "a model that generates no text from text"))


def _require_text_head(checkpoint: Checkpoint) -> None:
    classes = getattr(checkpoint.config, "architectures", None)
    if classes and all(_OTHER_HEAD.search(str(each)) for each in classes):
        raise refusal(checkpoint, "a model that labels text and generates none")


def refusal(checkpoint: Checkpoint, what: str) -> StartupError:
    """The error that says what a model is, and what we serve."""
    config = checkpoint.config
    kind = (getattr(config, "architectures", None) or [config.model_type])[0]
    kind = "".join(filter(str.isprintable, str(kind)))  # a stranger wrote it
    advice = ""
    if (checkpoint.folder / "handler.py").exists():
        advice = ". To run its handler.py, set BACKEND=handler and TRUST_REMOTE_CODE=true"
    return StartupError(f"{checkpoint.name} is {what} ({kind}). {SERVED}{advice}")
