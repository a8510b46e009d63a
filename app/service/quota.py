"""A limit that all owners share, without one of them being able to lock the others out."""

from collections import Counter

from ..settings import Settings


class Quota:
    """A count of what each owner holds. Any owner may take all of the limit while it is free.

    Once it is full, the others can still take their equal shares, so the total stays under twice
    the limit.
    """

    def __init__(self, settings: Settings) -> None:
        self._owners = max(1, len(set(settings.api_keys.values())))
        self._held: Counter[str] = Counter()
        self.used = 0

    def take(self, owner: str, amount: int, limit: int) -> bool:
        share = max(1, limit // self._owners)
        if self.used + amount > limit and self._held[owner] + amount > share:
            return False
        self._held[owner] += amount
        self.used += amount
        return True

    def give_back(self, owner: str, amount: int) -> None:
        self._held[owner] -= amount
        self.used -= amount
