"""A client or a deployment that was written against a release keeps working."""

import json
from pathlib import Path

from tests.released.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def test_nothing_released_is_gone(tmp_path):
    today = surface(tmp_path)
    assert RELEASED.keys() <= today.keys()
    gone = {key: set(text.split()) - set(today[key]) for key, text in RELEASED.items()}
    assert {key: names for key, names in gone.items() if names} == {}
