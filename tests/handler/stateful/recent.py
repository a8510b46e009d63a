import torch


class RecentStates:
    """A moving average of hidden states, which each call reads and then changes."""

    def __init__(self, width):
        self.vector = torch.zeros(1, 1, width)

    def update(self, hidden):
        self.vector = 0.5 * self.vector + 0.5 * hidden[:, -1:]
