"""The sentence encoder and the reranker. Both run on the CPU, since the KV pool fills a GPU."""

import hashlib
import json
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from ...contracts import Floats
from ...errors import StartupError
from ...models.hub import fetch_encoder
from ...models.pretrained import LOADING
from ...settings import DEFAULT_EMBEDDER, Settings
from ..vectors import Codes, Encoded
from .anchors import ASKING_AND_TELLING, BACKGROUND, GENERAL_QUESTIONS

logger = logging.getLogger(__name__)

BATCH, MOST_TOKENS = 16, 512
QUERY_CHARACTERS = 600  # the last ones said, which is where a long message has its question
NEAREST_ANCHORS = 4
CACHED_ROWS = 256  # that are widened at once, so that they stay in the processor's cache
_POOLINGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens"}


class _Transformer:
    """A small transformers model in int8, with its tokenizer. Any thread may use it."""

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
            from ...kernels.cpu.modules import quantize_linears  # words alone need no Numba

            quantize_linears(self.model)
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
                truncation=True,
                max_length=most,
                return_tensors="pt",
            )
        return self.model(**inputs)[0], inputs["attention_mask"]


class Query(NamedTuple):
    """A text as the encoder sees it."""

    code: Codes  # [width]
    background: float  # the cosine that an episode would have with it by chance
    personal: bool  # it is nearer to questions about the caller than to general ones

    def margins(self, codes: Codes) -> Floats:
        return _margins(cosines(codes, self.code), self.background)


class Embedder:
    """A sentence encoder, saved as sentence-transformers does. Any other encoder is mean-pooled."""

    def __init__(self, name: str) -> None:
        self._network = _Transformer(name, "MEMORY_EMBEDDER", transformers.AutoModel)
        self._pooling = _pooling_of(self._network.folder, name)
        own = _read_json(self._network.folder / "config_sentence_transformers.json", {})
        prompts = own.get("prompts") or {}
        self._query_prompt = prompts.get("query", "")
        self._episode_prompt = prompts.get("document") or prompts.get("passage") or ""
        kind = f"{self._network.weights} {self._pooling} {self._episode_prompt}"
        self.fingerprint = hashlib.sha256(kind.encode()).hexdigest()[:32]
        self._background = self.encode(BACKGROUND).codes
        among_them = np.sort(cosines(self._background, self._background.T))
        self._chance = float(among_them[:, -NEAREST_ANCHORS - 1 : -1].mean())
        self._general, self._asking, self._telling = (
            self.encode(each).codes.mean(axis=0)
            for each in (GENERAL_QUESTIONS, *zip(*ASKING_AND_TELLING, strict=True))
        )

    def encode(self, episodes: Sequence[str]) -> Encoded:
        return Encoded(self.fingerprint, self._codes([self._episode_prompt + x for x in episodes]))

    def query(self, said: str) -> Query:
        (code,) = self._codes([self._query_prompt + said[-QUERY_CHARACTERS:]])
        nearest = np.sort(cosines(self._background, code))[-NEAREST_ANCHORS:]
        return Query(code, float(nearest.mean()), _nearer(code, self._asking, self._general))

    def likeness(self, codes: Sequence[Codes]) -> Floats:
        """The margins among some episodes."""
        matrix = np.stack(codes)
        return _margins(cosines(matrix, matrix.T), self._chance)

    def asks(self, code: Codes) -> bool:
        """Whether an episode is nearer to questions that tell nothing than to those that do."""
        return _nearer(code, self._asking, self._telling)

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


def cosines(codes: Codes, code: Codes) -> Floats:
    """Those of each of `codes` with a code, or with columns of them. The sums are exact."""
    vector, parts = torch.from_numpy(code).float(), torch.from_numpy(codes).split(CACHED_ROWS)
    return (torch.cat([part.float() @ vector for part in parts]) / 127**2).numpy()


def _fingerprint(model: Any) -> str:
    digest = hashlib.sha256()
    for name, weight in sorted(model.named_parameters()):
        if "pooler" not in name:  # that may be absent, and then it is random
            digest.update(weight.detach().flatten()[:256].numpy().tobytes())
    return digest.hexdigest()


def _margins(cosines: Floats, chance: float) -> Floats:
    """Cosines on a scale that is alike for all encoders: 0 for chance, and 1 for the same text."""
    return (cosines - chance) / max(1 - chance, 1e-3)


def _nearer(code: Codes, one: Floats, other: Floats) -> bool:
    return bool(np.linalg.norm(code - one) < np.linalg.norm(code - other))


def load_encoders(settings: Settings) -> tuple[Embedder | None, Reranker | None]:
    def load(kind: type, name: str) -> Any:
        if name.lower() == "none" or not settings.memory_episodes:
            return None
        try:
            with ThreadPoolExecutor(1) as apart:  # see `quantize_linears`
                return apart.submit(kind, name).result()
        except StartupError as error:
            if (kind, name) != (Embedder, DEFAULT_EMBEDDER):
                raise
            logger.warning("Episodes will be recalled by their words alone: %s", error)
            return None

    return load(Embedder, settings.memory_embedder), load(Reranker, settings.memory_reranker)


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
