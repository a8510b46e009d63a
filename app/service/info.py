"""What `/info` and `LLM.info` say: the model, its backend and the limits in force."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from .. import __version__
from ..backends.base import Backend
from ..contracts import Task
from ..settings import Settings
from ..translation.languages import Languages
from .defaults import merge
from .embedding import Encoder
from .model import Model
from .parameters import Parameters

_PIPELINE_TAGS = {
    "generate": "text-generation",
    "embed": "feature-extraction",
    "rerank": "text-ranking",
}


class Features(BaseModel):
    """What the model and its backend can do."""

    chat: bool = Field(description="The model has a chat template.")
    tools: Literal["own", "plain"] | None = Field(description="The format of its tool calls.")
    reasoning: bool = Field(description="It has a way to mark reasoning.")
    seq2seq: bool = Field(description="The model has an encoder.")
    memory: bool = Field(description="`memory_id` and `/memories` work.")
    recall: Literal["meaning", "words"] | None = Field(description="How episodes are found.")
    embeddings: bool = Field(description="`inputs` may be embeddings.")
    pictures: bool = Field(False, description="Messages may have pictures.")
    prefill_logprobs: bool = Field(description="`decoder_input_details` works.")
    languages: bool = Field(False, description="`tgt_lang` works.")
    translator: bool = Field(False, description="It takes any text for one to translate.")


class ServedModel(BaseModel):
    """One of a server's models."""

    model_config = ConfigDict(protected_namespaces=())

    task: Task = Field(description="What it does.")
    model_id: str = Field(description="Hub id or folder.")
    model_sha: str | None = Field(description="The hub's commit.")
    names: list[str] = Field(description="What `model` can be on `/v1`.")
    runtime: str = Field(description="Where and how it runs.")
    max_input_tokens: int = Field(description="In a prompt, a text, or a query with one document.")
    dimensions: int | None = Field(None, description="Of an embedding model's vectors.")
    prompts: dict[str, str] = Field({}, description="An encoder's, by `prompt_name`.")


class ServerInfo(BaseModel):
    """What any server tells, and all that one with `BACKEND=handler` does."""

    model_config = ConfigDict(protected_namespaces=())

    model_id: str = Field(description="Hub id or folder.")
    model_sha: str | None = Field(description="The hub's commit.")
    backend: str = Field(description="The backend's name.")
    runtime: str = Field(description="Where and how the model runs.")
    max_concurrent_requests: int = Field(description="Running plus waiting.")
    max_client_batch_size: int = Field(description="Prompts in a request.")
    payload_limit: int = Field(description="Bytes in a body.")
    router: str = Field(description="Always `tokenmill`.")
    version: str = Field(description="Of tokenmill.")


class Info(ServerInfo):
    """The model, its backend and the limits in force."""

    model_pipeline_tag: str = Field(description="The hub's name for what MODEL_ID does.")
    models: list[ServedModel] = Field(description="MODEL_ID, and then those beside it.")
    features: Features = Field(description="What the model and backend can do.")
    languages: list[str] = Field(description="Codes for `tgt_lang`; some models take others too.")
    source_languages: list[str] = Field([], description="Likewise for `src_lang`.")
    adapters: list[str] = Field(description="The names that `adapter_id` takes.")
    default_parameters: dict[str, Any] = Field(description="What a request without any gets.")
    max_input_tokens: int = Field(description="In a prompt.")
    max_total_tokens: int = Field(description="Prompt plus output; for seq2seq, output alone.")
    max_document_characters: int = Field(description="In a request with `split`.")
    max_texts: int = Field(description="In a request to embed or to rerank.")
    max_pictures: int = Field(description="In a prompt; 0 if the model reads none.")
    max_picture_bytes: int = Field(description="In a picture's file.")
    max_picture_pixels: int = Field(description="In a picture.")
    max_beams: int = Field(description="1 if the backend has no beam search.")
    max_best_of: int = Field(description="Highest `best_of`.")
    max_stop_sequences: int = Field(description="In a request.")
    max_top_n_tokens: int = Field(description="Highest `top_n_tokens`.")
    max_batch_total_tokens: int = Field(description="Size of the KV pool.")
    max_batch_size: int = Field(description="Rows in a step.")
    validation_workers: int = Field(description="TGI's; always 1.")
    sha: str | None = Field(description="TGI's; always null.")
    docker_label: str | None = Field(description="TGI's; always null.")

    def serves(self, task: Task) -> bool:
        return any(each.task == task for each in self.models)


def describe_server(
    settings: Settings,
    model: Model | None,
    encoders: Sequence[Encoder],
    payload_limit: int,
    recall: Literal["meaning", "words"] | None = None,
) -> Info:
    """With no `model`, the first encoder is MODEL_ID."""
    backend = model.backend if model else encoders[0].backend
    limits, checkpoint = backend.limits, backend.checkpoint
    models = [*map(_served_encoder, encoders)]
    if model:
        models.insert(0, _served("generate", backend, model.served_names))
    tag = "text2text-generation" if limits.encoder else _PIPELINE_TAGS[models[0].task]
    languages = model.languages if model else Languages()
    chat = bool(model and model.tokenizer.pretrained.chat_template)
    return Info(
        model_id=checkpoint.name,
        model_sha=checkpoint.commit,
        model_pipeline_tag=tag,
        models=models,
        backend=model.backend_name if model else "encoder",
        runtime=backend.description,
        features=Features(
            chat=chat,
            tools="own" if model and model.chat_format.calls else "plain" if chat else None,
            reasoning=bool(model and model.chat_format.reasoning is not None),
            seq2seq=limits.encoder,
            memory=backend.memory is not None,
            recall=recall,
            embeddings=limits.embedding_width > 0,
            pictures=backend.tower is not None,
            prefill_logprobs=limits.prompt_logprobs,
            languages=bool(languages.targets),
            translator=languages.only_translates,
        ),
        languages=languages.targets,
        source_languages=languages.sources,
        adapters=[*settings.lora_adapters],
        default_parameters=merge(Parameters(), model.default_sources()).given() if model else {},
        max_input_tokens=limits.input_tokens,
        max_total_tokens=limits.context,
        max_document_characters=settings.max_document_characters,
        max_texts=settings.max_texts,
        max_pictures=settings.max_pictures if backend.tower else 0,
        max_picture_bytes=settings.max_picture_bytes,
        max_picture_pixels=settings.max_picture_pixels,
        max_beams=min(settings.max_beams, limits.beams),
        max_best_of=min(settings.max_best_of, limits.beams),
        max_stop_sequences=settings.max_stop_sequences,
        max_top_n_tokens=settings.max_top_n_tokens,
        max_batch_total_tokens=limits.cells,
        max_batch_size=limits.rows,
        **of_any_server(settings, payload_limit),
        validation_workers=1,
        sha=None,
        docker_label=None,
    )


def _served(task: Task, backend: Backend[Any], names: Sequence[str], **others: Any) -> ServedModel:
    return ServedModel(
        task=task,
        model_id=backend.checkpoint.name,
        model_sha=backend.checkpoint.commit,
        names=[*names],
        runtime=backend.description,
        max_input_tokens=backend.limits.input_tokens,
        **others,
    )


def _served_encoder(encoder: Encoder) -> ServedModel:
    dimensions = encoder.dimensions if encoder.task == "embed" else None
    prompts = {name: text for name, text in encoder.reader.recipe.prompts.items() if text}
    names = encoder.served_names
    return _served(encoder.task, encoder.backend, names, dimensions=dimensions, prompts=prompts)


def of_any_server(settings: Settings, payload_limit: int) -> dict[str, Any]:
    return {
        "max_concurrent_requests": settings.max_concurrent_requests,
        "max_client_batch_size": settings.max_client_batch_size,
        "payload_limit": payload_limit,
        "router": "tokenmill",
        "version": __version__,
    }
