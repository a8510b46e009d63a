"""Whatever is drafted for a reply with reasoning and calls, no bit of the reply changes."""

from random import Random
from unittest.mock import patch

import numpy as np
import pytest

from tests.engine.test_draft_models import ACCEPTED, DRAFTED
from tests.serving import user
from tests.tools.models import TOOLS
from tests.tools.quirks import NEXT, THINK
from tokenmill.engine.lookup import Lookup

CALLS = [("weather", {"city": "Oslo", "days": 3}), ("weather_map", {"at": [1.5, 2]})]
STYLES = [
    {},
    {"tool_choice": "required", "temperature": 1},
    {"temperature": 2, "logit_bias": {"300": 50, "40": 52}, "presence_penalty": 1},
    {"tool_choice": "required", "banned_strings": ["Os"], "stop": ["2]"], "temperature": 1},
]


def guessing(script, dice):
    """A lookup that mostly knows the script, and else picks a token, allowed or not."""

    def extend(self, draft, row):
        while draft.is_open:
            allowed = np.flatnonzero(draft.allowed()).tolist()
            right = script[row.length + len(draft.ids) :][:1] or allowed
            (tokens,) = dice.choices([right, allowed, range(draft.vocabulary)], [16, 3, 1])
            if not (tokens and draft.add(dice.choice(tokens))):
                break
        return 0

    return extend


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("hermes", "<think>a call</think>\n\n{}"),
        ("hermes", "<think>so {}\nand</think>done"),
        ("hermes-spelled", "<think>so {}\n</think>"),
        ("hermes-special", "Well. {}"),
        ("plain", "{}\nThat is all."),
        ("channels", f"{THINK}hm{NEXT}{{}}"),
        *((name, "{}") for name in ("llama", "mistral", "xml", "pythonic")),
    ],
)
def test_any_drafts_leave_the_reply_as_it_is(actor, name, form):
    model = actor(name)
    model.will_say(form.format(model.family.write(CALLS[:1] if name == "channels" else CALLS)))
    client, script = model.client, model.model.backend.script
    before = np.array([client.metric(ACCEPTED), client.metric(DRAFTED)])

    def reply(extend, seed, style):
        style = style | {"tools": TOOLS, "seed": seed, "top_n_tokens": 5}
        with patch.object(Lookup, "extend", extend):
            details = client.details(user("hello"), max_new_tokens=120, **style)
        return details | {"timings": None}

    for seed, style in enumerate(STYLES):
        expected = reply(lambda *_: 0, seed, style)
        assert reply(guessing(script, Random(seed)), seed, style) == expected
    accepted, drafted = [client.metric(ACCEPTED), client.metric(DRAFTED)] - before
    assert 20 < accepted < drafted
