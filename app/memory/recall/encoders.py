"""The sentence encoder and the reranker. Both run on the CPU, since the KV pool fills a GPU."""

import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor

from ...contracts import Floats
from ...errors import StartupError
from ...models.hub import fetch_encoder
from ...models.pretrained import LOADING
from ..store.vectors import Codes

Loaded = TypeVar("Loaded")

BATCH, MOST_TOKENS = 16, 512
QUERY_CHARACTERS = 600  # the last ones said, which is where a long message has its question
RECENT_TEXTS = 32
_POOLINGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens"}


class _Transformer:
    """A small transformers model, with its tokenizer. Any thread may use it."""

    def __init__(self, name: str, setting: str, kind: Any) -> None:
        path = Path(name).expanduser()
        self.folder = path if path.is_dir() else fetch_encoder(name, setting)
        try:
            with LOADING:
                options = {"trust_remote_code": False}
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, **options)
                model, report = kind.from_pretrained(
                    self.folder, output_loading_info=True, **options
                )
            if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
                raise ValueError(f"it lacks the weights {min(missing)}")
            self.model, self._tokenizing = model.float().eval(), threading.Lock()
            self.weights = _fingerprint(self.model)
            from ...models.bert import swap_layers  # words alone need no Numba

            self._layers = swap_layers(self.model.base_model)
            self.run(["a", "a b"])
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"{name} cannot serve as {setting}: {reason}") from error

    @torch.inference_mode()
    def run(self, *texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The model's first output for texts or pairs of them, and the mask of their tokens."""
        most = min(MOST_TOKENS, self._tokenizer.model_max_length)
        with self._tokenizing:  # each call sets the tokenizer's padding and truncation
            inputs = self._tokenizer(
                *map(list, texts),
                padding=True,
                padding_side="right",
                truncation=True,
                max_length=most,
                return_tensors="pt",
            )
        if self._layers:
            self._layers.calling.lengths = inputs["attention_mask"].sum(1).tolist()
        return self.model(**inputs)[0], inputs["attention_mask"]

    def pieces(self, text: str) -> int:
        """The number of a text's tokens. An unknown one counts as several."""
        with self._tokenizing:
            tokens = self._tokenizer.tokenize(text, verbose=False)
        return len(tokens) + 2 * int(tokens.count(self._tokenizer.unk_token))


class Encoder:
    """A sentence encoder, saved as sentence-transformers does. Any other encoder is mean-pooled."""

    def __init__(self, name: str) -> None:
        self._network = _Transformer(name, "MEMORY_EMBEDDER", transformers.AutoModel)
        self._pooling = _pooling_of(self._network.folder, name)
        own = _read_json(self._network.folder / "config_sentence_transformers.json", {})
        prompts = own.get("prompts") or {}
        self._query_prompt = prompts.get("query", "")
        self._episode_prompt = prompts.get("document") or prompts.get("passage") or ""
        self.kind = f"{self._network.weights} {self._pooling} {self._episode_prompt}"
        self.pieces = self._network.pieces
        # A turn's text is a query first, and then an episode.
        self._code = lru_cache(RECENT_TEXTS)(lambda text: self._codes([text]))
        self.width = len(self.query("a"))

    def episodes(self, texts: Sequence[str]) -> Codes:
        texts = [self._episode_prompt + text for text in texts]
        return self._code(texts[0]) if len(texts) == 1 else self._codes(texts)

    def query(self, text: str) -> Codes:
        return np.asarray(self._code(self._query_prompt + text)[0])

    def _codes(self, texts: Sequence[str]) -> Codes:
        order, parts = np.argsort([len(text) for text in texts], kind="stable"), []
        for start in range(0, len(texts), BATCH):  # of like lengths, which need little padding
            hidden, mask = self._network.run([texts[place] for place in order[start:][:BATCH]])
            parts.append(
                hidden[:, 0] if self._pooling == "cls" else (hidden * mask[..., None]).sum(1)
            )
        unit = torch.nn.functional.normalize(torch.cat(parts), dim=1)
        return (127 * unit).round().to(torch.int8).numpy()[order.argsort()]


class Reranker:
    """A cross-encoder, which reads a text and an episode together."""

    def __init__(self, name: str) -> None:
        kind = transformers.AutoModelForSequenceClassification
        self._network = _Transformer(name, "MEMORY_RERANKER", kind)
        if (labels := self._network.model.config.num_labels) != 1:
            raise StartupError(f"MEMORY_RERANKER must give one score, and {name} gives {labels}")

    def scores(self, said: str, episodes: Sequence[str]) -> Floats:
        logits, _ = self._network.run([said[-QUERY_CHARACTERS:]] * len(episodes), episodes)
        return logits[:, 0].numpy()


def _fingerprint(model: Any) -> str:
    digest = hashlib.sha256()
    for name, weight in sorted(model.named_parameters()):
        if "pooler" not in name:  # that may be absent, and then it is random
            digest.update(weight.detach().flatten()[:256].numpy().tobytes())
    return digest.hexdigest()


def load(kind: Callable[[str], Loaded], name: str) -> Loaded:
    with ThreadPoolExecutor(1) as apart:  # see `swap_layers`
        return apart.submit(kind, name).result()


def _pooling_of(folder: Path, name: str) -> str:
    pooling = "mean"
    for module in _read_json(folder / "modules.json", []):
        if (kind := module["type"].rpartition(".")[2]) == "Pooling":
            config = _read_json(folder / module["path"] / "config.json", {})
            flagged = (mode for mode, flag in _POOLINGS.items() if config.get(flag))
            pooling = config.get("pooling_mode") or next(flagged, "")
        elif kind not in ("Transformer", "Normalize"):
            raise StartupError(f"MEMORY_EMBEDDER: {name} has a {kind} module, which is unsupported")
    if pooling not in tuple(_POOLINGS):
        raise StartupError(f"MEMORY_EMBEDDER: {name} must pool by the mean or by the first token")
    return pooling


def _read_json(path: Path, absent: Any) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else absent
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
