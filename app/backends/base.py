"""The class that every backend extends."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from ..contracts import Lease, Limits, Outcome, Request, Row, Slots
from ..errors import StartupError

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..models.memory import VectorMemory
    from ..settings import Settings
    from .tower import TowerRunner

LeaseT = TypeVar("LeaseT", bound=Lease)

DECODER_DEFAULTS: Mapping[str, Any] = {"do_sample": False, "max_new_tokens": 256}
SEQ2SEQ_DEFAULTS: Mapping[str, Any] = {
    "num_beams": 5,
    "early_stopping": True,
    "max_new_tokens": 128,
}
DEFAULT_ROWS = 256


class Backend(ABC, Generic[LeaseT]):
    """A loaded model. It is built, and then driven, on the engine's thread alone.

    A subclass loads the model in `__init__` and sets `limits` there.
    """

    limits: Limits
    defaults: Mapping[str, Any] = DECODER_DEFAULTS  # for `parameters`
    description = ""  # where and how the model runs, for the log and /info
    default_model: ClassVar[str | None] = None
    takes_adapters: ClassVar[bool] = False  # LORA_ADAPTERS, and `Checkpoint.adapter`
    takes_gguf: ClassVar[bool] = False
    text_is_chat = False  # a plain string is one user turn
    payload_bytes = 0  # raises the default PAYLOAD_LIMIT
    overlaps = False  # true for an `OverlappingRunner`
    saves_prefixes = False  # in PREFIX_CACHE_DIR
    memory: VectorMemory | None = None
    tower: TowerRunner | None = None  # if `Request.pictures` work
    why_blind = "this backend takes no pictures; they need a vision model, on `decoder`"
    warm_up_slots: Slots | None = None  # read once before "Ready", which compiles their kernel
    draft_model: Backend[Any] | None = None  # set by the service, for the engine

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.checkpoint, self.settings = checkpoint, settings

    @classmethod
    def preflight(cls, settings: Settings) -> None:
        """Refuse what can be refused before the model is downloaded."""

    @abstractmethod
    def admit(self, request: Request, rows: Sequence[Row]) -> LeaseT | None:
        """Reserve cache space for a request. Returns None when the cache is full.

        A preempted request passes the rows that it had generated.
        """

    @abstractmethod
    def run(self, leases: Sequence[LeaseT]) -> list[Outcome]:
        """Do each lease's planned work. If this raises, each half is run again by itself."""

    def cell_usage(self) -> tuple[int, int]:
        """KV cells that jobs hold, and those that only the prefix cache does. For any thread."""
        return 0, 0

    def bounded_usage(self) -> Mapping[str, tuple[int, int, int]]:
        """The same and the pool's size, for any "window_cells" and "states"."""
        return {}

    def erase_prefixes(self, owner: str) -> None:
        """Erase an owner's prefixes, and those that its jobs so far will leave. For any thread."""

    def flush(self) -> None:
        """Finish what must outlast the process. The engine calls it after its last step."""

    def lengths(self, positions: int | None, encoder: bool = False) -> tuple[int, int]:
        """The context and the input limit, from the settings and the model's `positions`.

        None is a model with relative positions, which has no hard limit.
        """
        return context_and_input(self.settings, positions, encoder)


def context_and_input(
    settings: Settings, positions: int | None, encoder: bool = False
) -> tuple[int, int]:
    total, inputs = settings.max_total_tokens, settings.max_input_tokens
    for name, wanted in (("MAX_TOTAL_TOKENS", total), ("MAX_INPUT_TOKENS", inputs)):
        if positions and wanted and wanted > positions:
            raise StartupError(f"{name} is {wanted}, but the model has {positions} positions")
    context = total or positions or 1024
    if encoder:
        return context, inputs or positions or 512
    if inputs and inputs >= context:
        raise StartupError(f"MAX_INPUT_TOKENS ({inputs}) must be below the context ({context})")
    return context, inputs or context - 1
