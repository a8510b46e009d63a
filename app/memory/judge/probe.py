"""A probe: a small classifier over a model's hidden states, fitted to labelled examples.

It is kernel ridge regression, which has a closed form. The examples lie beside this file, one on a
line: its labels, a tab, and its text or its two texts. A model wrote and labelled them.
"""

import hashlib
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from ...workers import Workers

logger = logging.getLogger(__name__)

RIDGE, SHARPNESS = 0.1, 2  # by cross-validation over the examples' writers

Texts = Sequence[Sequence[str]]  # each one text, or a pair
Scores = dict[str, float]  # by label: near 1 where it applies, and near 0 where it does not


@dataclass(frozen=True, slots=True)
class Features:
    """A way to turn texts into vectors."""

    of: Callable[[Texts, str], Awaitable[Tensor]]  # takes the texts and their owner
    name: str  # the same only where the vectors are
    standardized: bool  # its dimensions differ in scale, and so are evened out


class Probe:
    """The classifier for one file of examples."""

    def __init__(self, examples: str, features: Features, workers: Workers) -> None:
        self._file = Path(__file__).with_name("examples") / f"{examples}.tsv"
        self._features, self._workers = features, workers
        self._labels: list[str] = []
        self._fitted: dict[str, Tensor] = {}

    async def fit(self) -> None:
        """Running the examples takes a while, so the result is kept beside the hub's models."""
        content = self._file.read_text("utf-8")
        rows = [line.split("\t") for line in content.splitlines()]
        self._labels = sorted({label for row in rows for label in row[0].split()})
        name = hashlib.sha256(
            f"{self._features.name} {RIDGE} {SHARPNESS} {content}".encode()
        ).hexdigest()
        with suppress(OSError, SafetensorError):
            self._fitted = {x: part.float() for x, part in load_file(_kept(name)).items()}
            return
        logger.info("Fitting the memory's judge to %d %s, once", len(rows), self._file.stem)
        vectors = await self._features.of([texts for _, *texts in rows], "")
        targets = torch.tensor([[x in row[0].split() for x in self._labels] for row in rows])
        fitting = partial(_fit, vectors, targets.float(), self._features.standardized)
        fitted = await self._workers.run("", fitting)
        self._fitted = {name: part.float() for name, part in fitted.items()}
        with suppress(OSError, SafetensorError):  # then the next start fits it again
            save_file(fitted, unfinished := _kept(f"{name}.{os.getpid()}"))
            unfinished.replace(_kept(name))

    async def scores(self, texts: Texts, owner: str) -> list[Scores]:
        if not texts:
            return []
        vectors = await self._features.of(texts, owner)
        rows = await self._workers.run(owner, partial(self._predict, vectors))
        return [dict(zip(self._labels, row, strict=True)) for row in rows.tolist()]

    def _predict(self, vectors: Tensor) -> Tensor:
        own = self._fitted
        placed = normalize((vectors - own["mean"]) / own["deviation"])
        return _kernel(placed, own["examples"]) @ own["weights"]


def _fit(vectors: Tensor, targets: Tensor, standardized: bool) -> dict[str, Tensor]:
    mean, deviation = vectors.mean(0), vectors.std(0).clamp(min=1e-6)
    if not standardized:
        mean, deviation = torch.zeros_like(mean), torch.ones_like(deviation)
    examples = normalize((vectors - mean) / deviation).half()
    gram = _kernel(examples.float(), examples.float()) + RIDGE * torch.eye(len(examples))
    weights = torch.cholesky_solve(targets, torch.linalg.cholesky(gram)).contiguous()
    return {"mean": mean, "deviation": deviation, "examples": examples, "weights": weights}


def _kernel(some: Tensor, others: Tensor) -> Tensor:
    """The Gaussian kernel, for vectors of length 1."""
    return (SHARPNESS * (some @ others.T - 1)).exp()


def _kept(name: str) -> Path:
    return cached_assets_path("tokenmill", "probes") / f"{name}.safetensors"
