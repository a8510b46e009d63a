"""`reasoning_effort` and `enable_thinking`, each as the other where a template needs that."""

from collections.abc import Mapping
from typing import Any

from .formats import Channels

_EFFORT, _SWITCH = "reasoning_effort", "enable_thinking"
# OpenAI's API has these too, and its models with channels know only low, medium and high.
_NEAREST = {"none": "low", "minimal": "low", "xhigh": "high"}


def reasoning_variables(template: str, channels: Channels | None) -> frozenset[str]:
    """Those of the two that steer this model's reasoning in their own right."""
    read = frozenset(name for name in (_EFFORT, _SWITCH) if name in template)
    return read | {_SWITCH} if channels else read


def reasoning_controls(
    given: Mapping[str, Any], template: str, channels: Channels | None
) -> tuple[Mapping[str, Any], str]:
    """The variables for the template, and what to put after its opening of the reply."""
    variables, effort = dict(given), given.get(_EFFORT)
    if _SWITCH in template:
        if effort and _EFFORT not in template:
            variables.setdefault(_SWITCH, variables.pop(_EFFORT) != "none")
        return variables, ""
    if not channels:
        return variables, ""
    is_off = variables.pop(_SWITCH, effort != "none") is False
    if _EFFORT in template and (nearest := _NEAREST.get("none" if is_off else str(effort))):
        variables[_EFFORT] = nearest
    # As other templates do it: with reasoning that is empty, and already over.
    return variables, (channels.header(channels.reasoning) + channels.boundary) * is_off
