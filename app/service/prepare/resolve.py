"""A call's parameters, resolved once: defaults merged, limits checked, and tokens looked up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any
from urllib.parse import quote

from ...chat import ChatOptions, Conversation, check_options, toolbox
from ...contracts import Beams, Constraints, LogprobKind, Sampling
from ...errors import InvalidRequestError
from ...grammar import GrammarSource, grammar_source
from ...text.placeholders import placeholders
from ...validation import check_ids
from ...workers import LONG_TEXT
from ..calls import Call
from ..model import Model, token_list
from ..parameters import LONGEST_MEMORY_ID, Parameters
from .checks import check_call, unsplittable
from .languages import (
    Direction,
    check_languages,
    direction,
    is_translation,
    require_source,
    with_defaults,
)
from .prompts import PromptOptions


@dataclass(frozen=True, slots=True)
class Resolved:
    """What all of a call's prompts have in common. None never stands for "use the default"."""

    merged: Parameters  # as the API names them, for replies and hooks
    search: Sampling | Beams | None  # None is greedy
    random_seed: bool  # each prompt draws its own
    sequences: int  # to generate, for each prompt
    returned: int  # how many of them the caller gets
    constraints: Constraints  # but for those that depend on the prompt's length
    grammar: GrammarSource | None
    strict: bool  # all of the grammar must be enforced
    end_tokens: frozenset[int]
    stop: Sequence[str]
    banned_strings: Sequence[str]
    prompt: PromptOptions
    decoder_start: int | None
    max_new_tokens: int  # before it is clamped to the context
    default_limit: bool  # the caller did not choose it
    limit_yields: bool  # to the KV pool and to MAX_REPLY_TOKENS, as a default does
    reasoning_budget: int | None
    max_length: int | None  # of prompt plus output, if the limit was given that way
    min_length: int
    logprobs: LogprobKind
    top_n_tokens: int
    prompt_logprobs: bool
    details: bool
    echoes: bool  # the reply repeats a text prompt
    warnings: Sequence[str]
    unenforced: bool = False  # a schema has parts that only the finished value can be held to

    @property
    def width(self) -> int:
        """The most rows that one prompt's job has at once."""
        return self.search.width if isinstance(self.search, Beams) else self.sequences


def resolve(model: Model, call: Call) -> Resolved:
    """Resolve a call's parameters, or raise why no prompt could run with them."""
    own, of_user = _with_users_memory(model, call)
    merged = with_defaults(model, own, call.dialect.defaults)
    check_call(model, call, merged)
    if own.max_new_tokens and (own.min_new_tokens or 0) > own.max_new_tokens:
        raise InvalidRequestError.about(
            "{min_new_tokens} must be at most {max_new_tokens} ({most}), got {least}",
            most=own.max_new_tokens,
            least=own.min_new_tokens,
        )
    returned = merged.num_return_sequences or 1
    sequences = max(returned, merged.best_of or 1)
    details = returned > 1 or any(
        (merged.details, merged.decoder_input_details, merged.top_n_tokens)
    )
    ends, way = _end_tokens(model, call, merged), direction(model, merged)
    texts = [prompt for prompt in call.prompts if isinstance(prompt, str)]
    chats = model.languages.by_chat and isinstance(call.prompts[0], Conversation)
    way = way if texts or chats else replace(way, task="", cue="")
    worded = {"src_lang": way.source, "tgt_lang": way.target, "prefix": way.task or merged.prefix}
    merged = merged.model_copy(update=worded)
    if texts and call.dialect.add_special_tokens:
        require_source(model, merged)
        check_languages(model, merged, texts)
    spec, limit = merged.grammar, merged.max_new_tokens or model.backend.limits.context
    prompt = prompt_options(model, merged, way, call.dialect.add_special_tokens)
    if (spec or prompt.chat.tools) and not ends:
        raise InvalidRequestError.about(
            "{field} needs an end token; drop {ignore_eos}", "grammar" if spec else "tools"
        )
    if spec and spec.type == "regex" and prompt.chat.tools:
        raise InvalidRequestError.about("with {tools}, {grammar} must be JSON, not a regex")
    default_limit = own.max_new_tokens is None and own.max_length is None
    return Resolved(
        merged,
        _search(merged),
        random_seed=merged.seed is None,
        sequences=sequences,
        returned=returned,
        constraints=_constraints(model, merged, ends, way),
        grammar=grammar_source(spec.type, spec.value) if spec else None,
        strict=bool(spec and spec.is_strict),
        end_tokens=ends,
        stop=merged.stop or (),
        banned_strings=merged.banned_strings or (),
        prompt=prompt,
        decoder_start=way.decoder_start,
        max_new_tokens=max(limit, own.min_new_tokens or 0),
        default_limit=default_limit,
        limit_yields=default_limit or call.dialect.limit_yields,
        reasoning_budget=call.dialect.reasoning_budget,
        max_length=None if merged.max_new_tokens else merged.max_length,
        min_length=(merged.min_length or 0) if merged.min_new_tokens is None else 0,
        logprobs=_logprobs(call, merged, scored=call.stream or details or sequences > 1),
        top_n_tokens=merged.top_n_tokens or 0,
        prompt_logprobs=bool(merged.decoder_input_details),
        details=details,
        echoes=call.dialect.echoes if merged.return_full_text is None else merged.return_full_text,
        warnings=[
            *model.warnings,
            *call.dialect.warnings,
            *of_user,
            *_unheeded(model, call, merged),
        ],
    )


def _with_users_memory(model: Model, call: Call) -> tuple[Parameters, list[str]]:
    """The call's parameters with the memory that its `user` names, or a warning that it names none.

    Many clients send one `user` for everybody, so only the operator can say that it is a person.
    """
    own = call.parameters
    if not (call.user and model.backend.memory) or own.memory_id or own.use_memory is False:
        return own, []
    if not model.settings.memory_from_user:
        shared = model.operator_defaults.get("memory_id")
        outcome = "the server's shared memory was used" if shared else "nothing was remembered"
        advice = "Send `memory_id`, or start the server with MEMORY_FROM_USER=true"
        return own, [f"`user` names no memory, so {outcome}. {advice}."]
    if len(name := f"user:{quote(call.user[:LONGEST_MEMORY_ID], '@+:|')}") > LONGEST_MEMORY_ID:
        raise InvalidRequestError.about("{user} is too long to name a memory; send {memory_id}")
    return own.model_copy(update={"memory_id": name}), []


def prompt_options(
    model: Model, merged: Parameters, way: Direction, add_special_tokens: bool = True
) -> PromptOptions:
    truncate, side = merged.truncate, merged.truncate_side
    if merged.truncation not in (None, False, "do_not_truncate") and not truncate:
        truncate = model.backend.limits.input_tokens
        side = side or model.tokenizer.pretrained.truncation_side
    separate = merged.separate_reasoning
    chat = ChatOptions(
        merged.chat_template_kwargs or {},
        merged.continue_final_message,
        merged.add_generation_prompt,
        escape=not model.settings.special_tokens_in_messages,
        format=model.chat_format,
        tools=toolbox(merged),
        answer_has_grammar=merged.grammar is not None,
        separate_reasoning=True if separate is None and merged.tools else separate,
    )
    check_options(model.tokenizer, chat)
    frame = way.frame if add_special_tokens else ((), ())
    prefix = way.task or merged.prefix or ""
    return PromptOptions(frame, truncate, side == "right", chat, prefix, way.cue)


def _unheeded(model: Model, call: Call, merged: Parameters) -> list[str]:
    """A warning for each parameter that this call's form of prompt gives nothing to act on."""
    first, names = call.prompts[0], list[str]()
    text, asks = isinstance(first, str), model.languages.by_chat and merged.tgt_lang
    if not (isinstance(first, Conversation) or (text and (model.backend.text_is_chat or asks))):
        names += ["chat_template_kwargs", "continue_final_message", "add_generation_prompt"]
        names += ["separate_reasoning"]
    if model.languages.by_task or model.languages.by_chat:
        names += [] if text or isinstance(first, Conversation) else ["src_lang", "tgt_lang"]
    elif not ((text and call.dialect.add_special_tokens) or merged.in_parts):
        names += ["src_lang", "tgt_lang"] if model.languages.target_tags else ["src_lang"]
    given = [name for name in names if getattr(call.parameters, name)]
    warnings = [f"`{name}` has no effect on a prompt of this form." for name in given]
    if (
        (field := unsplittable(merged))
        and not merged.split
        and _loses_placeholders(model, call, merged)
    ):
        warnings.append(f"With `{field}`, a translation may change the text's placeholders.")
    if merged.clean_up_tokenization_spaces:
        warnings.append("`clean_up_tokenization_spaces` is not supported, so spaces were kept.")
    return warnings


def _loses_placeholders(model: Model, call: Call, merged: Parameters) -> bool:
    texts = [each for each in call.prompts if is_translation(model, merged, each)]
    return any(isinstance(text, str) and any(placeholders(text[:LONG_TEXT])) for text in texts)


def _fields_of(kind: type, merged: Parameters) -> dict[str, Any]:
    """The parameters that are named like fields of the dataclass `kind`."""
    given = merged.given()
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


def _search(merged: Parameters) -> Sampling | Beams | None:
    if merged.do_sample:
        return Sampling(**{"seed": 0} | _fields_of(Sampling, merged))
    if merged.num_beams and merged.num_beams > 1:
        return Beams(merged.num_beams, **_fields_of(Beams, merged))
    return None


def _ids(model: Model, field: str, names: Sequence[int | str]) -> list[int]:
    look_up = model.tokenizer.single_token
    ids = [name if isinstance(name, int) else look_up(field, name) for name in names]
    check_ids(field, ids, model.backend.limits.vocabulary)
    return ids


def _end_tokens(model: Model, call: Call, merged: Parameters) -> frozenset[int]:
    ends = frozenset() if merged.ignore_eos else model.end_tokens
    if merged.eos_tokens is not None:
        ends = frozenset(_ids(model, "eos_tokens", merged.eos_tokens))
    return ends.union(_ids(model, "stop_token_ids", call.dialect.extra_end_tokens))


def _constraints(
    model: Model, merged: Parameters, ends: frozenset[int], way: Direction
) -> Constraints:
    generation = model.checkpoint.generation
    masks = {*_ids(model, "mask_tokens", merged.mask_tokens or ())}
    masks.update(token_list(generation.get("suppress_tokens")))
    if len(masks) >= model.backend.limits.vocabulary:
        raise InvalidRequestError.about("{mask_tokens} masks every token")
    bias = {int(token): value for token, value in (merged.logit_bias or {}).items()}
    _ids(model, "logit_bias", list(bias))
    first = _ids(
        model,
        "forced_bos_token",
        [] if merged.forced_bos_token is None else [merged.forced_bos_token],
    )
    if way.first_token is not None:
        if first not in ([], [way.first_token]):
            raise InvalidRequestError.about("{tgt_lang} and {forced_bos_token} disagree; drop one")
        first = [way.first_token]
    phrases = generation.get("bad_words_ids") or []
    by_id: Mapping[str, Any] = {
        "logit_bias": bias,
        "mask_tokens": sorted(masks),
        "mask_first_tokens": token_list(generation.get("begin_suppress_tokens")),
        "banned_phrases": [p for p in phrases if len(p) > 1 or p[0] not in ends],
        "forced_tokens": dict(enumerate(first)),
    }
    return Constraints(**{**_fields_of(Constraints, merged), **by_id})


def _logprobs(call: Call, merged: Parameters, scored: bool) -> LogprobKind:
    if call.dialect.logprobs == "raw":
        return "raw" if merged.details or (merged.best_of or 1) > 1 else "none"
    return "final" if scored else "none"
