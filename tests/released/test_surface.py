"""A program written against a release keeps working."""

import asyncio
import json
import pkgutil
from pathlib import Path

import pytest

from tests.released.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def test_nothing_released_is_gone_and_new_arguments_are_optional_and_last(tmp_path):
    today, broken = surface(tmp_path), {}
    for key, text in RELEASED.items():
        old, new = text.split(), today.get(key)
        if new is None or not set(old) <= set(new):
            broken[key] = sorted(set(old) - set(new or ()))
        elif key.startswith("arguments "):
            kept, added = new[: len(old)], new[len(old) :]
            if kept != old or not all(name.endswith("?") for name in added):
                broken[key] = new
    assert broken == {}


@pytest.mark.parametrize(
    "name",
    [
        *(f"app.contracts:{name}" for name in ("Event", "FinishReason", "Floats", "Ints")),
        "app.contracts:LogprobKind",
        "app.service.calls:Prompt",
        "app.service.calls:Exchange",
    ],
)
def test_type_aliases(name):
    assert pkgutil.resolve_name(name)


def test_a_program_that_generates_through_the_service(checkpoint, small, tmp_path):
    from app.errors import InvalidRequestError, UnavailableError
    from app.service.calls import Call, Dialect
    from app.service.facade import Service
    from app.service.parameters import Parameters
    from app.settings import Settings
    from app.telemetry.latency import Exchange
    from app.text.chat import Conversation, Message

    chat = Conversation([Message("user", "what is my cat?")])
    plain = Parameters(max_new_tokens=12, temperature=0, use_memory=False)
    model = {"model_id": str(checkpoint("mistral")), "device": "cpu"}

    async def recalled(service, prompt, owner):
        call = Call([prompt], Parameters(memory_id="m"), False, Dialect(), Exchange(owner=owner))
        (reply,) = await service.generate(call)
        assert call.exchange.jobs == [reply.record]
        return reply.memory.episodes

    async def program():
        service = Service(Settings(**model, backend="memory", data_dir=tmp_path))
        await service.start()
        first, second = await service.generate(Call(["the rain", chat], plain))
        assert first.answers[0].text == small.text("the rain")
        assert second.answers[0].text == small.text(
            [{"role": "user", "content": "what is my cat?"}]
        )
        assert (first.parameters.max_new_tokens, first.parameters.num_beams) == (12, 1)
        updates = [update async for update in service.run(Call(["the rain"], plain, stream=True))]
        ids = [delta.piece.id for update in updates for delta in update.deltas]
        assert ids == [piece.id for piece in updates[-1].reply.answers[0].pieces]
        assert ids == small.ids("the rain")
        await recalled(service, "my cat is green.", "ada")
        assert [await recalled(service, chat, owner) for owner in ("ada", "bob")] == [
            ["my cat is green."],
            [],
        ]
        with pytest.raises(InvalidRequestError, match="empty"):
            await service.generate(Call([""], plain))
        await service.drain()
        with pytest.raises(UnavailableError):
            await service.generate(Call(["a"], plain))
        await service.stop()

    asyncio.run(program())
