"""Every setting, declared once. Each is a flag (--model-id) and a variable (MODEL_ID)."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import (
    AliasChoices,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from .errors import StartupError
from .validation import describe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_EMBEDDER = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2,"
    "sentence-transformers/all-MiniLM-L6-v2"
)
DEFAULT_JUDGE = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli"
DEFAULT_PAYLOAD_LIMIT = 32 << 20
MOST_TEXTS = 1 << 16  # a body with more is refused before its texts are validated
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0)]


def _setting(default: Any, description: str, names: str = "", **rules: Any) -> Any:
    """A field. `names` adds those that TGI and SageMaker give it; of several, the first wins."""
    aliases = AliasChoices(*names.split()) if names else None
    return Field(default, description=description, validation_alias=aliases, **rules)


class Settings(BaseSettings):
    """The settings, from keywords and then from the environment.

    None means that the value is worked out at start-up, or that the feature is off.
    """

    model_config = SettingsConfigDict(
        frozen=True, env_ignore_empty=True, protected_namespaces=(), loc_by_alias=False
    )

    model_id: str | None = _setting(
        None,
        f"Hub id, folder, GGUF file or `repo:Q4_K_M`. Default: {DEFAULT_MODEL}.",
        "model_id hf_model_dir hf_model_id",
    )
    revision: str | None = _setting(
        None,
        "Branch, tag or commit of MODEL_ID on the hub.",
        "revision hf_revision hf_model_revision",
    )
    served_model_name: Annotated[tuple[str, ...], NoDecode] = _setting(
        (), "The model's names on `/v1`, separated by commas. Default: MODEL_ID."
    )
    embedding_model_id: str | None = _setting(
        None, "Hub id or folder of a second model, which serves `/v1/embeddings`."
    )
    rerank_model_id: str | None = _setting(
        None, "Hub id or folder of a second model, which serves `/v1/rerank`."
    )
    auto_truncate: bool = _setting(
        False, "Cut texts that are too long to embed or rerank, unless a request says not to."
    )
    backend: str = _setting(
        "auto",
        "What runs the model: auto, decoder, seq2seq, memory, neuron, transformers, handler, a "
        "plug-in's name or module:Class.",
    )
    trust_remote_code: bool = _setting(
        False,
        "Run Python code that comes with the checkpoint.",
        "trust_remote_code hf_trust_remote_code hf_model_trust_remote_code",
    )
    device: str = _setting(
        "auto",
        "auto, cpu, cuda or cuda:N. auto takes a GPU if there is one.",
        pattern=r"^(auto|cpu|cuda(:\d+)?)$",
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = _setting(
        "auto",
        "Float type on a GPU: float32, float16 or bfloat16. auto is bfloat16 if the card supports "
        "it, and otherwise float16, or float32 for a model that overflows in float16.",
    )
    quantize: Literal["auto", "int8", "int4", "none", "gptq", "awq"] = _setting(
        "auto",
        "Format of the weights: int8 (or s8), int4 or none, which is float32 on a CPU. auto keeps "
        "a checkpoint's own 4 to 6 bits where it can. It turns floats into int8, except on a GPU, "
        "for a reranker, or for a model that runs on transformers. gptq and awq mean auto, for a "
        "checkpoint in that format.",
        "quantize hf_model_quantize",
    )
    lora_adapters: Annotated[dict[str, str], NoDecode] = _setting(
        {}, "PEFT adapters, separated by commas: `name=folder_or_hub_id`, or a hub id alone."
    )
    enforce_eager: bool = _setting(False, "On a GPU, run without CUDA graphs, which is slower.")
    overlap_steps: bool = _setting(True, "On a GPU, plan each step while the previous one runs.")
    threads: Count | None = _setting(
        None, "CPU threads for the model. Default: what CPU affinity and the cgroup quota allow."
    )
    speculate: Annotated[int, Field(ge=0, le=32)] | None = _setting(
        None, "Most tokens that speculation guesses at once; 0 or none turns it off. Default: 7."
    )
    draft_model_id: str | None = _setting(
        None, "Hub id or folder of a small model with the same vocabulary, for speculation."
    )
    generation_defaults: Annotated[dict[str, Any], NoDecode] = _setting(
        {}, 'Default `parameters` for every request, as JSON, such as `{"temperature": 0}`.'
    )
    special_tokens_in_messages: bool = _setting(
        False,
        "Read special-token text in a chat message as that token. Unsafe with untrusted text.",
    )
    postprocess: Literal["arabic"] | None = _setting(
        None, "Set to arabic to tidy the spaces around Arabic prefixes and punctuation in replies."
    )

    data_dir: Path | None = _setting(
        None, "Folder for the memories' SQLite file. Default: the user's data folder."
    )
    database_url: SecretStr | None = _setting(
        None,
        "The memories' database: sqlite:///FILE or postgresql://USER@HOST/NAME. Default: SQLite "
        "in DATA_DIR.",
    )
    memory_max_norm: float = _setting(
        0.01,
        "Longest vector that a memory's matrix adds to a prompt, as a multiple of the mean "
        "embedding norm; 0 is no limit.",
        ge=0,
        lt=1e6,
    )
    memory_slots: Count = _setting(
        4096, "How many of a memory's newest tokens the `associative` rule keeps."
    )
    memory_episodes: bool = _setting(True, "Keep callers' text, and recall it into their prompts.")
    memory_recall_tokens: int = _setting(
        256, "Most prompt tokens that recalled episodes may take.", ge=0
    )
    memory_embedder: str = _setting(
        DEFAULT_EMBEDDER,
        "Embedding models for recall by meaning: hub ids or folders, separated by commas, or none.",
    )
    memory_judge: str | None = _setting(
        None,
        "Entailment model that recognizes facts, corrections and wishes to forget: a hub id, a "
        f"folder or none. Default: {DEFAULT_JUDGE}, unless MEMORY_EMBEDDER is none.",
    )
    memory_reranker: str = _setting(
        "none", "Reranker that reorders the best episodes: a hub id, a folder or none."
    )
    memory_min_relevance: float = _setting(
        0.14,
        "Base relevance that an episode needs to be recalled; 0 is chance and 1 is the same text.",
        ge=-1,
        le=1,
    )
    memory_from_user: bool = _setting(
        False, "For a request with a `user` and no `memory_id`, use the memory `user:NAME`."
    )
    max_memories: Count = _setting(10_000, "Most memories for each API key's name.")
    max_episodes: Count = _setting(50_000, "Most episodes in one memory.")
    max_memory_queue: Count = _setting(32, "Most requests that may wait for one memory.")

    stored_responses_mb: float = _setting(
        256, "Megabytes of RAM for what `/v1/responses` stores; 0 stores nothing.", ge=0, lt=1e9
    )
    stored_responses_ttl: float = _setting(
        86_400, "Seconds that a response is kept after its conversation last grew.", gt=0, lt=1e9
    )

    neuron_tp_degree: Count = _setting(2, "NeuronCores that the model is split over.")
    neuron_amp: Literal["bf16", "f16", "f32"] = _setting(
        "bf16", "Float type for arithmetic: bf16, f16 or f32."
    )
    neuron_gqa: Literal[
        "shard-over-heads", "shard-over-batch", "replicated-heads", "all-gather-heads"
    ] = _setting(
        "shard-over-heads",
        "How KV heads are split over cores: shard-over-heads, replicated-heads or "
        "all-gather-heads.",
    )
    neuron_buckets: Annotated[tuple[Annotated[int, Field(ge=2)], ...], NoDecode] = _setting(
        (), "Prompt lengths to compile, separated by commas. Default: powers of two from 128."
    )
    neuron_compile_workers: Count | None = _setting(
        None, "Compilers that run at once. Default: one for each 12 GiB of free memory."
    )
    neuron_cache_dir: Path | None = _setting(
        None, "Where compiled graphs are kept. Default: the user's cache folder."
    )

    hostname: str = _setting(
        "127.0.0.1",
        "Address to listen on. The variable is ignored unless it is an IP address, since Docker "
        "sets it to the machine's name.",
    )
    default_hostname: str = _setting(
        "127.0.0.1", "Address to listen on if HOSTNAME gives none. The images set it to 0.0.0.0."
    )
    # SageMaker's variable wins, since an image's PORT is only a default.
    port: int = _setting(
        8080,
        "Port to listen on; 0 takes a free one.",
        "sagemaker_bind_to_port port",
        ge=0,
        le=65535,
    )
    api_key: SecretStr | None = _setting(
        None, "The secret that callers must send, or several as name:secret, separated by commas."
    )
    allow_unauthenticated: bool = _setting(
        False,
        "Let the memory backend run without API_KEY beyond loopback. Set it only if a gateway "
        "checks callers.",
    )
    cors_allow_origin: Annotated[tuple[str, ...], NoDecode] = _setting(
        (), "Origins that browsers may call from, separated by commas; * is any."
    )

    max_input_tokens: Count | None = _setting(
        None,
        "Most tokens in a prompt. Default: from the model.",
        "max_input_tokens max_input_length",
    )
    max_total_tokens: Annotated[int, Field(ge=4)] | None = _setting(
        None,
        "Most tokens in a prompt plus its output; for seq2seq, in the output alone. Default: from "
        "the model.",
    )
    max_concurrent_requests: Count = _setting(
        128,
        "Most requests running or waiting. More get a 429, unless their key has less than its "
        "equal share.",
    )
    max_client_batch_size: Count = _setting(64, "Most prompts in one request.")
    max_texts: Count = _setting(
        2048, "Most texts in one request to embed or rerank.", le=MOST_TEXTS
    )
    max_text_tokens: Count = _setting(
        8192, "Most tokens in a text to embed or rerank, even if the model could read more."
    )
    max_text_characters: Count = _setting(
        8_000_000,
        "Most characters in one request to embed or rerank. A query or prompt counts once for "
        "each text.",
    )
    max_beams: Count = _setting(64, "Highest `num_beams` and `num_return_sequences`.")
    max_best_of: Count = _setting(64, "Highest `best_of`.")
    max_request_rows: Count = _setting(
        1024, "Most sequences in one request: its prompts times its beams or samples."
    )
    max_reply_tokens: Count = _setting(
        500_000,
        "Most tokens in one reply, counting all sequences, alternatives and echoed prompts.",
    )
    max_document_characters: Count = _setting(
        500_000, "Most characters in a request whose text is split, as a translation is."
    )
    max_stop_sequences: int = _setting(32, "Most stop strings in one request.", ge=0)
    max_top_n_tokens: int = _setting(20, "Highest `top_n_tokens` and `top_logprobs`.", ge=0)
    payload_limit: Count | None = _setting(
        None,
        "Most bytes in a request's body. Default: 32 MB, or more if a backend needs it for "
        "embeddings.",
    )
    max_pictures: int = _setting(32, "Most pictures in one prompt; 0 turns pictures off.", ge=0)
    max_picture_bytes: Count = _setting(20_000_000, "Most bytes in a picture's file.")
    max_picture_pixels: Count = _setting(
        65_000_000, "Most pixels in a picture, before it is scaled.", le=178_000_000
    )
    max_picture_tokens: Count | None = _setting(
        None,
        "Tokens that a picture is scaled down to. Default: the model's own, but for Qwen and "
        "Mistral at most 1,024 on a CPU and 4,096 on a GPU.",
    )
    picture_cache_mb: float = _setting(
        512, "Megabytes of RAM for caching the vectors of recent pictures.", ge=0, lt=1e9
    )
    max_batch_total_tokens: Annotated[int, Field(ge=4)] | None = _setting(
        None, "Size of the KV pool, in tokens. Default: from the free memory."
    )
    max_batch_size: Count | None = _setting(
        None, "Most sequences in one step. Default: 256, or 4 on Neuron."
    )
    max_batch_prefill_tokens: Count | None = _setting(
        None,
        "Prompt tokens that a step aims for. It may take half as many again, and it never splits "
        "an encoder's input. Default: 2,048 on a GPU, 128 on a CPU with quantized weights, and "
        "otherwise 256 or 512.",
    )
    prefix_cache_tokens: Annotated[int, Field(ge=0)] | None = _setting(
        None,
        "Size of the prefix cache, in tokens; 0 turns it off. Default: on a CPU, 256 MB or one "
        "context, whichever is more; on a GPU, the whole KV pool.",
    )
    prefix_cache_dir: Path | None = _setting(
        None, "Folder in which the prefix cache is also kept, so that it survives a restart."
    )
    prefix_cache_dir_gb: float = _setting(
        10, "Most gigabytes in PREFIX_CACHE_DIR, for all models together.", gt=0, lt=1e9
    )

    request_timeout: Seconds | None = _setting(
        None,
        "Seconds that a request may take, from its arrival to its last byte, before it fails with "
        "a 504. Default: no limit.",
    )
    client_timeout: Seconds = _setting(
        60, "Seconds that a client may stall while it sends or reads."
    )
    step_timeout: Seconds = _setting(300, "Seconds that one step may take before `/live` fails.")
    graceful_termination_timeout: Seconds = _setting(
        25, "Seconds that running requests get to finish after SIGTERM."
    )

    log_level: Literal["debug", "info", "warning", "error"] = _setting(
        "info", "Lowest level to log: debug, info, warning or error."
    )
    json_output: bool = _setting(False, "Log JSON lines.")
    otlp_endpoint: str | None = _setting(
        None,
        "OpenTelemetry collector for traces. It is sent gRPC, or HTTP if the address has port "
        "4318 or a path.",
    )
    otlp_service_name: str = _setting("tokenmill", "The service's name in traces.")
    compute_type: str = _setting(
        "tokenmill", "Value of TGI's `x-compute-type` reply header.", pattern="^[ -~]+$"
    )

    _exposure: str | None = PrivateAttr(None)  # how other machines can call, if they can

    @field_validator(
        "threads", "speculate", "max_input_tokens", "max_total_tokens", "postprocess", mode="before"
    )
    @classmethod
    def _auto_is_absent(cls, value: Any, about: ValidationInfo) -> Any:
        if about.field_name == "speculate" and value == "none":
            return 0
        return None if value in ("auto", "none") else value

    @field_validator("prefix_cache_dir", mode="before")
    @classmethod
    def _a_folder(cls, value: Any) -> Any:
        if not (value and isinstance(value, str | Path)):
            return value or None  # an empty path would be the working folder
        try:
            path = Path(value).expanduser()
        except RuntimeError as error:
            raise ValueError("there is no such home folder") from error
        if os.path.isfile(path):  # noqa: PTH113 - `is_file` raises where it may not look
            raise ValueError("this is a file, not a folder")
        return path

    @field_validator("quantize", "dtype", "log_level", mode="before")
    @classmethod
    def _other_spellings(cls, value: Any, about: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        ours = {
            "quantize": {"s8": "int8"},
            "dtype": {"half": "float16", "float": "float32"},
            "log_level": {"warn": "warning", "trace": "debug"},
        }
        return ours[str(about.field_name)].get(value.lower(), value.lower())

    @field_validator("lora_adapters", mode="before")
    @classmethod
    def _named_adapters(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: str(source) for name, source in value.items()}
        entries = value.split(",") if isinstance(value, str) else value
        if not isinstance(entries, Iterable):
            return value
        adapters: dict[str, str] = {}
        for entry in filter(str.strip, map(str, entries)):
            name, named, source = (part.strip() for part in entry.partition("="))
            name, source = (name, source) if named else (name.partition("@")[0], name)
            if not (name and source) or name in adapters:
                raise ValueError(
                    "an adapter's name or source is empty, or a name is repeated; "
                    "write name=folder_or_hub_id"
                )
            adapters[name] = source
        return adapters

    @field_validator("generation_defaults", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("cors_allow_origin", "neuron_buckets", "served_model_name", mode="before")
    @classmethod
    def _from_list(cls, value: Any) -> Any:
        return (
            re.findall(r"https?://[^\s,\"]*[^\s,\"\]]|[^\s,\[\]\"]+", value)
            if isinstance(value, str)
            else value
        )

    @field_validator("api_key")
    @classmethod
    def _keys_parse(cls, value: SecretStr | None) -> SecretStr | None:
        _named_keys(value)
        return value

    @property
    def data_folder(self) -> Path:
        return (self.data_dir or user_data_path("tokenmill")).expanduser()

    @property
    def api_keys(self) -> dict[str, str]:
        """Each secret with its owner's name. A bare token, like no key at all, owns the name ""."""
        return _named_keys(self.api_key)

    @property
    def admits_anyone(self) -> bool:
        """Whether nothing is known to check callers."""
        return not (self.api_key or self.allow_unauthenticated)

    def exposed(self, how: str) -> "Settings":
        """These settings, for a server that other machines may be able to call."""
        copy = self.model_copy()
        copy._exposure = how
        return copy

    def check_memories_are_guarded(self) -> None:
        if self._exposure and self.admits_anyone:
            raise StartupError(
                f"the memory backend has no API key, and {self._exposure}, so anyone could read "
                "every memory; set API_KEY, or set ALLOW_UNAUTHENTICATED=true if something in "
                "front checks callers"
            )


# The heading of each run of settings, by its first one.
_HEADINGS = {
    "model_id": "The model",
    "data_dir": "Memory",
    "stored_responses_mb": "Stored responses",
    "neuron_tp_degree": "Neuron",
    "hostname": "Listening and access",
    "max_input_tokens": "Limits on a request",
    "max_pictures": "Pictures",
    "max_batch_total_tokens": "Batching",
    "request_timeout": "Timeouts",
    "log_level": "Logs and traces",
}


def grouped_settings() -> dict[str, dict[str, FieldInfo]]:
    """The settings under their headings, for `--help` and the manual."""
    groups: dict[str, dict[str, FieldInfo]] = {}
    for name, field in Settings.model_fields.items():
        if name in _HEADINGS:
            group = groups[_HEADINGS[name]] = {}
        group[name] = field
    return groups


class GivenSettings(Settings):
    """Settings from keywords alone, for a library inside someone else's program."""

    @classmethod
    def settings_customise_sources(cls, *_: Any, init_settings: Any, **__: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return (init_settings,)


def read_settings(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Make settings, or raise a `StartupError` that names the bad ones and shows no secret."""
    try:
        return kind(**values)
    except ValidationError as error:
        problems = [{**each, "loc": [str(each["loc"][0]).upper()]} for each in error.errors()]
        for problem in problems:
            if problem["type"] == "extra_forbidden":
                problem |= {"type": "unknown_key", "msg": "there is no such setting"}
        raise StartupError(describe(problems, secrets=("API_KEY", "DATABASE_URL"))) from None


def other_names(setting: str) -> list[str]:
    aliases = Settings.model_fields[setting].validation_alias
    choices = aliases.choices if isinstance(aliases, AliasChoices) else []
    return [str(name) for name in choices if name != setting]


def _named_keys(value: SecretStr | None) -> dict[str, str]:
    keys: dict[str, str] = {}
    for entry in value.get_secret_value().split(",") if value else ():
        name, named, secret = entry.strip().partition(":")
        name, secret = (name, secret) if named else ("", name)
        if not secret or secret in keys:
            raise ValueError("a key's secret is empty or repeated; write secret or name:secret")
        keys[secret] = name
    return keys
