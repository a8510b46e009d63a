"""The choice, at each step, between prompt lookup and the draft model."""

from collections.abc import Sequence

from ...contracts import Request, Row, Runner
from .lookup import Lookup
from .model import ModelDrafts, can_draft


class Drafter:
    """One job's proposer of drafts. Lookup is free, so it goes first while the reply copies."""

    def __init__(self, request: Request, longest: int, model: Runner | None) -> None:
        self._request, self._longest = request, longest
        self._lookup = Lookup(request.source or request.prompt, longest)
        self._model = ModelDrafts(model, request) if model and can_draft(model, request) else None
        self._looked_up: Sequence[int] = ()

    def propose(self, row: Row) -> Sequence[int]:
        room = min(self._longest, self._request.max_new_tokens - len(row.ids) - 1)
        self._looked_up = self._lookup.propose(row.ids, room)
        if not self._model or (self._looked_up and self._lookup.is_copying):
            return self._looked_up
        return self._model.propose(row, room) or self._looked_up

    def learn(self, row: Row, gained: int) -> None:
        """Take in a step's result. Lookup is judged on it even where its draft was not used."""
        new = row.ids[-gained:]
        right = [guess == token for guess, token in zip(self._looked_up, new, strict=False)]
        self._lookup.learn(len(right), [*right, False].index(False))
        self._looked_up = ()
        if self._model:
            self._model.learn(row, gained)

    def pause(self) -> None:
        """Free what the draft model holds. A later proposal takes it up again."""
        if self._model:
            self._model.close()
