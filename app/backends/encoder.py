"""Embedding models and rerankers. A job is one text, and its result is one vector."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import transformers
from torch import Tensor

from ..contracts import Floats, Lease, Limits, Move, Outcome, Request, Row
from ..errors import StartupError, UnsupportedModelError
from ..models.balance import Balancer
from ..models.blocks import Stack
from ..models.encoder import EncoderNetwork, HostedEncoder, StackEncoder
from ..models.families import Family, encoder_family_of, text_config
from ..models.loader import Loader
from ..models.pooling import Pooler, pooler_of
from ..models.recipe import Recipe
from .base import Backend
from .devices import choose_device, choose_kernels, require_room

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings

logger = logging.getLogger(__name__)

# On a CPU and on a GPU: a step's tokens, its texts, and its multiplications. Those take some 30 ms,
# for which other models' streams wait. A CPU's are for each thread.
STEP_TOKENS = {"cpu": 512, "cuda": 8192}
STEP_TEXTS = {"cpu": 64, "cuda": 512}
STEP_WORK = {"cpu": 3e9, "cuda": 1e12}
FLOAT_COST = 4  # of a multiplication on a CPU, against one in int8
LEAST_STEP_TOKENS = 128  # with fewer, a product would wait for its weights
WARM_UP_TOKENS = 40
UNSTATED_LENGTH = 512  # tokens, where neither the tokenizer nor the config has a limit


class TextLease(Lease):
    """A text on its way through the stages. Every token sees every other, so none can wait."""

    def __init__(self, request: Request, stages: int) -> None:
        self.request, self._stages = request, stages
        self.stage = 0  # the next one
        self.hidden: Tensor | None = None  # its input
        self.reached: tuple[int, Tensor | None] = 0, None  # the same after the step that ran

    @property
    def backlog(self) -> int:
        return max(2, len(self.request.prompt) * (self._stages - self.stage) // self._stages)

    def plan(self, budget: int, draft: Sequence[int]) -> int:
        return len(self.request.prompt) if budget > 0 else 0

    def commit(self, moves: Sequence[Move]) -> None:
        self.stage, self.hidden = self.reached

    def close(self) -> None:
        self.hidden, self.reached = None, (0, None)


class EncoderBackend(Backend[TextLease]):
    """The backend for the models that read a text whole and generate nothing."""

    network: EncoderNetwork
    pooler: Pooler

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        recipe: Recipe,
        length: int | None,
        samples: Sequence[Sequence[int]] = (),
        depth: float | None = None,
    ) -> None:
        """`length` is the most tokens that a text is to have, if the model has the positions.

        `samples` are the tokens of a few short texts, on which the layers are balanced. With a
        `depth`, a vector is the mean hidden state after that share of the layers, and no head runs.
        """
        super().__init__(checkpoint, settings)
        config, self._device = text_config(checkpoint.config), choose_device(settings)[0]
        kind, classifies = self._device.type, not depth and _classifies(checkpoint, recipe)
        if not (classifies or recipe.modules or depth):
            logger.warning("%s has no modules.json, so it is pooled by the mean", checkpoint.name)
        try:
            family = own_family(checkpoint, recipe, settings)
            positions = family.positions(config, None)
        except UnsupportedModelError as reason:
            logger.info("Running %s on transformers: %s", checkpoint.name, reason)
            family, positions = None, getattr(config, "max_position_embeddings", None)
        positions = positions if positions and positions > 0 else None
        length = min(filter(None, (length, positions)), default=UNSTATED_LENGTH)
        length = min(length, settings.max_text_tokens)
        texts = settings.max_batch_size or STEP_TEXTS[kind]
        tokens = settings.max_batch_prefill_tokens or STEP_TOKENS[kind]
        # A step may overdraw its budget for its last job, and for its assured one.
        rows = max(length, 3 * tokens)
        self.limits = Limits(length, length, config.vocab_size, rows, texts, step_tokens=tokens)
        if family:
            self._load_family(family, recipe, classifies, [x[:length] for x in samples if x])
        else:
            self._load_hosted(recipe, classifies)
        self._stages = math.ceil(self.network.stages * (depth or 1))
        if depth:
            self.pooler = Pooler(["mean"])
        self._work = STEP_WORK[kind]
        if kind == "cpu":
            in_floats = settings.quantize == "none" or not family
            self._work *= torch.get_num_threads() / (FLOAT_COST if in_floats else 1)
        if not settings.max_batch_prefill_tokens:  # a step runs at least one stage, however large
            affordable = int(self._work * self.network.stages / self.network.weights)
            tokens = min(tokens, max(LEAST_STEP_TOKENS, affordable))
            self.limits = replace(self.limits, step_tokens=tokens)
        self.description = self.network.description
        self.step_bytes = rows * self.network.row_bytes * (kind != "cpu")
        self.width = len(self._first_vector())

    @torch.inference_mode()
    def _first_vector(self) -> Floats:
        """That of a text long enough to compile the GPU kernels that short ones do not use."""
        texts = [Request([0] * min(WARM_UP_TOKENS, self.limits.context), 0)]
        try:
            return self.pooler(self.network.run(texts, None, range(self._stages)), texts)[0]
        except (RuntimeError, TypeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise StartupError(f"{self.checkpoint.name} cannot read a text: {reason}") from error

    def _load_family(
        self, family: Family, recipe: Recipe, classifies: bool, samples: Sequence[Sequence[int]]
    ) -> None:
        config, weights = text_config(self.checkpoint.config), self.checkpoint.open_weights()
        wide = family.needs_wide_activations(config)
        kernels = choose_kernels(self.settings, family.float16_overflows, wide, weights.quantized)
        quantize = self.settings.quantize
        rounds = kernels.device.type == "cpu" and quantize in ("auto", "int8")
        balances = rounds and family.balanced and samples and not weights.quantized
        balancer = Balancer(kernels) if balances else None
        load = Loader(weights, balancer or kernels, quantize, (), family.prefixes, family.renames)
        leftovers = [*family.leftovers, "lm_head.weight"]
        require_room(load.needed_bytes(leftovers), kernels.device, "QUANTIZE=int8")
        assert family.encoder
        built = family.encoder(config, load, self.limits.context)
        if classifies and family.classifier:
            self.pooler = family.classifier(config, weights)
        else:
            self.pooler = pooler_of(recipe, config, weights)
        load.finish(leftovers)
        if isinstance(built, Stack):
            stack = balancer.balanced(built, samples) if balancer else built
            built = StackEncoder(kernels, stack, self.limits.cells)
        self.network = built

    def _load_hosted(self, recipe: Recipe, classifies: bool) -> None:
        from ..models.pretrained import load_pretrained

        checkpoint, kind = self.checkpoint, transformers.AutoModel
        if classifies:
            kind, self.pooler = transformers.AutoModelForSequenceClassification, Pooler(["cls"])
        else:
            self.pooler = pooler_of(
                recipe, text_config(checkpoint.config), checkpoint.open_weights()
            )
            if checkpoint.config.is_encoder_decoder:
                kind = transformers.AutoModelForTextEncoding
        device, dtype = choose_device(self.settings)
        model = load_pretrained(checkpoint, device, dtype, kind=kind, with_pooler=classifies)
        self.network = HostedEncoder(model)

    @contextmanager
    def room_kept(self) -> Iterator[None]:
        """Hold the GPU memory of the largest step, while a KV pool takes all that is left."""
        try:
            ballast = torch.empty(self.step_bytes, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"a text of {self.limits.context} tokens for {self.checkpoint.name} does not fit "
                f"on {self._device}"
            ) from error
        yield
        del ballast

    def admit(self, request: Request, rows: Sequence[Row]) -> TextLease:
        return TextLease(request, self._stages)

    @torch.inference_mode()
    def run(self, leases: Sequence[TextLease]) -> list[Outcome]:
        """Short texts at the same stage share a pass, and a long one has its own."""
        passes: dict[int | TextLease, list[TextLease]] = defaultdict(list)
        for lease in leases:
            is_long = len(lease.request.prompt) > self.limits.step_tokens
            passes[lease if is_long else lease.stage].append(lease)
        outcomes = {lease: each for some in passes.values() for lease, each in self._pass(some)}
        return [outcomes[lease] for lease in leases]

    def _pass(self, leases: Sequence[TextLease]) -> Iterator[tuple[TextLease, Outcome]]:
        network, first = self.network, leases[0].stage
        texts = [lease.request for lease in leases]
        lengths = [len(text.prompt) for text in texts]
        affordable = round(network.stages * self._work / (network.weights * sum(lengths)))
        last = min(self._stages, first + max(1, affordable))
        earlier = [lease.hidden for lease in leases if lease.hidden is not None]
        hidden = network.run(texts, torch.cat(earlier) if first else None, range(first, last))
        if last == self._stages:
            vectors = self.pooler(hidden, texts)
            return zip(leases, (Outcome(vector=each) for each in vectors), strict=True)
        for lease, own in zip(leases, hidden.clone().split(lengths), strict=True):
            lease.reached = last, own
        return ((lease, Outcome()) for lease in leases)


def own_family(checkpoint: Checkpoint, recipe: Recipe, settings: Settings) -> Family:
    """The family that runs an encoder, or an `UnsupportedModelError` if transformers is to."""
    if settings.backend == "transformers":
        raise UnsupportedModelError("BACKEND says so")
    return encoder_family_of(checkpoint.config, _classifies(checkpoint, recipe))


def _classifies(checkpoint: Checkpoint, recipe: Recipe) -> bool:
    """Whether the model's own head gives the result, and not sentence-transformers' modules."""
    architectures = checkpoint.config.architectures or [""]
    return not recipe.modules and architectures[0].endswith("ForSequenceClassification")
