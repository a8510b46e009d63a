"""How likely a draft token is to be accepted, learned from those before it in the same job."""

BANDS = 5  # of the draft model's own confidence, which at first is taken at its word
LEARNING_RATE = 0.1


class Odds:
    """Moving averages of acceptance: over all draft tokens, and for each band of confidence."""

    def __init__(self) -> None:
        self.overall = 0.7
        self._by_band = [(band + 1) / (BANDS + 0.3) for band in range(BANDS)]

    def of(self, confidence: float) -> float:
        return self._by_band[_band(confidence)]

    def learn(self, confidence: float, accepted: bool) -> None:
        self.overall += LEARNING_RATE * (accepted - self.overall)
        self._by_band[_band(confidence)] += LEARNING_RATE * (accepted - self.of(confidence))


def _band(confidence: float) -> int:
    return min(int(confidence * BANDS), BANDS - 1)
