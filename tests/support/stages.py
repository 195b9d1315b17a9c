"""A pipeline stage with no model in it."""

from macft.backends.model_runner import BoundaryActivations


class Doubling:
    """A stage that doubles its input, and so its gradient. The loss's gradient is the last stage's output."""

    def __init__(self, transport, fails_at=None):
        self._transport = transport
        self.held = 0
        self.most = 0
        self.grads = []
        self.calls = 0
        self.fails_at = fails_at

    def transport(self, stages):
        return self._transport

    def forward(self, batches, inputs, goal):
        self._count(1)
        if inputs:
            return [2 * activations.values for activations in inputs]
        return [2 * values for values in batches]

    def boundary_activations(self, tapes):
        return list(map(BoundaryActivations, tapes))

    def backward(self, tapes, grads, scale):
        self._count(-1)
        input_grads = [2 * grad for grad in grads or tapes]
        self.grads += input_grads
        return input_grads

    def _count(self, change):
        self.calls = self.calls + 1
        self.held = self.held + change
        self.most = max(self.most, self.held)
        if self.calls == self.fails_at:
            raise MemoryError
