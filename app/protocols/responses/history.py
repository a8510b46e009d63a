"""Stored responses in the protocol's words: how one is kept, and how a conversation is read back.

An item's id holds its response's id and its place there, so finding it needs no index.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from ...errors import InvalidRequestError, NotFoundError
from ...llm import AsyncLLM
from ...service.inputs import MOST_MESSAGES
from ...service.stored import StoredResponse
from .schema import (
    InputCall,
    InputCallOutput,
    InputImage,
    InputItem,
    InputMessage,
    InputReasoning,
    ItemReference,
    ModelResponse,
    has_pictures,
    text_of,
)

STORES_NOTHING = "nothing is stored in a batch, or with STORED_RESPONSES_MB=0"
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_PREFIXES |= {"function_call_output": "fco"}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})(in|out)([0-9]{1,6})")
_ITEM: TypeAdapter[Any] = TypeAdapter(InputItem)


def item_id(kind: str, response_id: str, side: str, place: int) -> str:
    return f"{_PREFIXES[kind]}_{response_id.removeprefix('resp_')}{side}{place}"


class ResponseHistory:
    """One request's view of its owner's stored responses."""

    def __init__(self, llm: AsyncLLM, owner: str) -> None:
        self._store, self._most_bytes = llm.responses, llm.payload_limit
        self._pending = self._store.begin(owner)
        self.bytes_read = 0  # of a conversation's stored items

    def response(self, response_id: str) -> dict[str, Any]:
        found = self._find(response_id)
        head: dict[str, Any] = json.loads(found.head)  # pydantic would stop at 200 levels
        return head | {"output": list(map(json.loads, found.outputs))}

    def delete(self, response_id: str) -> None:
        if not self._store.delete(self._pending.owner, response_id):
            raise self._missing(f"the response {response_id!r:.80}")

    def input_items(self, response_id: str) -> list[dict[str, Any]]:
        """All that a response read but its instructions, oldest first."""
        found = self._find(response_id)
        return list(map(json.loads, self._read(found.previous, found.inputs)))

    def conversation(self, previous: str | None, given: Sequence[Any]) -> list[Any]:
        """The items up to the end of `previous`, and then those given, with no reference left."""
        named = [item.id if isinstance(item, ItemReference) else item for item in given]
        items = self._read(previous, named, "previous_response_id", "input")
        return [_ITEM.validate_json(item) if isinstance(item, bytes) else item for item in items]

    def keep(self, response: ModelResponse, inputs: tuple[bytes | str, ...]) -> str | None:
        """Store a finished response, or say why that is not done."""
        memories = {name for each in self._pending.sources.values() for name in each.memories}
        if response.memory and response.memory.memory_id:
            memories.add(response.memory.memory_id)
        head, outputs = to_json(response, exclude={"output"}), tuple(map(to_json, response.output))
        stored = StoredResponse(
            response.id, response.previous_response_id, head, inputs, outputs, tuple(memories)
        )
        return self._store.add(self._pending, stored)

    def _read(
        self,
        previous: str | None,
        inputs: Sequence[Any],
        chain_field: str | None = None,
        input_field: str | None = None,
    ) -> list[Any]:
        """The whole conversation, with each stored item as its JSON. None of it is parsed yet."""
        chain: list[StoredResponse] = []
        while previous and len(chain) <= MOST_MESSAGES:
            chain.append(self._find(previous, chain_field, earlier=bool(chain)))
            previous = chain[-1].previous
        if previous or len(inputs) + sum(len(x.inputs + x.outputs) for x in chain) > MOST_MESSAGES:
            raise _too_long(f"{MOST_MESSAGES} items")
        items = []
        for each in reversed(chain):
            items += [self._item(item, chain_field) for item in each.inputs + each.outputs]
            self._pending.sources[each.id] = each
        items += [self._item(item, input_field) for item in inputs]
        stored = [item for item in items if isinstance(item, bytes)]
        self.bytes_read = sum(map(len, stored))
        if self.bytes_read > self._most_bytes:
            raise _too_long(f"{self._most_bytes} bytes (PAYLOAD_LIMIT)")
        if len(set(stored)) < len(stored):  # each has its id in it
            raise InvalidRequestError.about("{input} refers to an item that it already has")
        return items

    def _find(
        self, response_id: str, field: str | None = None, earlier: bool = False
    ) -> StoredResponse:
        if found := self._store.get(self._pending.owner, response_id):
            return found
        place = ", which is earlier in this conversation," if earlier else ""
        raise self._missing(f"the response {response_id!r:.80}{place}", field)

    def _item(self, item: Any, field: str | None) -> Any:
        """The item itself, or the one that it is the id of."""
        if not isinstance(item, str):
            return item
        parts = _ITEM_ID.fullmatch(item)
        if parts and (source := self._store.get(self._pending.owner, f"resp_{parts[1]}")):
            items, place = source.inputs if parts[2] == "in" else source.outputs, int(parts[3])
            if place < len(items) and isinstance(items[place], bytes):
                self._pending.sources[source.id] = source
                return items[place]
        raise self._missing(f"the item {item!r:.80}", field)

    def _missing(self, what: str, field: str | None = None) -> NotFoundError:
        """One error for every cause, so that it tells nothing of another owner's responses."""
        why = (
            "it was deleted, has expired or made room for others, or this server never stored it "
            "for this API key"
            if self._store.limit
            else STORES_NOTHING
        )
        advice = "; send the whole conversation as `input`, with no references" if field else ""
        return NotFoundError.about("{text}", field, text=f"{what} was not found: {why}{advice}")


def _too_long(most: str) -> InvalidRequestError:
    template = "{input} and the stored items that it goes on from must have at most {most}"
    return InvalidRequestError.about(template, most=most)


def stored_inputs(response_id: str, items: Sequence[Any]) -> tuple[bytes | str, ...]:
    """A request's items as they are kept, which is in the form that `input_items` lists."""

    def stored(place: int, item: Any) -> bytes:
        fields = _listed(item)
        name = item_id(fields["type"], response_id, "in", place)
        return to_json({"id": name, "status": "completed", **fields})

    return tuple(
        item.id if isinstance(item, ItemReference) else stored(place, item)
        for place, item in enumerate(items)
    )


def _listed(item: InputMessage | InputReasoning | InputCall | InputCallOutput) -> dict[str, Any]:
    match item:
        case InputMessage() if has_pictures(item.content):
            return {"type": "message", "role": item.role, "content": _parts(item.content)}
        case InputMessage():
            part: dict[str, Any] = {"type": "input_text", "text": text_of(item.content)}
            if item.role == "assistant":
                part |= {"type": "output_text", "annotations": []}
            return {"type": "message", "role": item.role, "content": [part]}
        case InputReasoning():
            parts = [{"type": "reasoning_text", "text": each.text} for each in item.content or ()]
            return {"type": item.type, "summary": [], "content": parts}
        case InputCall():
            return item.model_dump() | {"arguments": to_json(item.arguments).decode()}
        case InputCallOutput():
            output = _parts(item.output) if has_pictures(item.output) else text_of(item.output)
            return item.model_dump() | {"output": output}


def _parts(content: Sequence[Any]) -> list[dict[str, Any]]:
    return [
        part.model_dump() | {"detail": part.detail or "auto"}
        if isinstance(part, InputImage)
        else {"type": "input_text", "text": part.text}
        for part in content
    ]
