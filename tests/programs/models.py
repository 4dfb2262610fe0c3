"""Users' models. A comment marks the line that is to be blamed."""

import paddle
import paddle.nn.functional as F
from paddle import nn


class Gate(nn.Layer):
    def forward(self, x):
        h = paddle.tanh(x) + 1
        y = h if h.sum() > 0 else h * 2  # Branch Decorated
        return y * 1.5 + h.exp()


class Branch(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last, self.dropout = nn.Linear(4, 6), Gate(), nn.Linear(6, 2), nn.Dropout(0.2)

    def forward(self, x):
        x = self.dropout(self.first(x))
        for layer in (self.gate, self.last):
            x = layer(x)
        return x


class Decorated(Branch):
    @paddle.jit.to_static(full_graph=True)
    def forward(self, x):
        return self.last(self.gate(self.first(x)))


class View(Branch):
    def forward(self, x):
        y = self.first(x) * 1
        z = F.relu(y - 0.1)
        y[0].scale_(10)  # View
        return self.last(y + z)


class IntoZeros(Branch):
    def forward(self, x):
        h = self.first(x)
        y = paddle.zeros(h.shape, h.dtype)
        y[:, :3].add_(h[:, 3:])  # IntoZeros
        return self.last(y + h)


class Rewritten(Branch):
    """As the advice has it."""

    def forward(self, x):
        h = paddle.tanh(self.dropout(self.first(x))) + 1
        y = h * 1 if h.sum() > 0 else h * 2
        y[0] = y[0] * 10
        return self.last(y * 1.5 + h.exp())


class Round(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient


class ByDesign(Branch):
    """Each line has a gradient that is not its slope, and is no fault."""

    def forward(self, x):
        h = self.dropout(F.relu(self.first(x) * self.first.bias))
        h = h + (h.round() - h).detach()
        with paddle.no_grad():
            top = h.abs().max()
        frozen = h * 3
        frozen.stop_gradient = True
        h = h / (top + 1) + frozen + Round.apply(h * 2) + h / (float(h.max()) + 1)
        h.register_hook(lambda gradient: gradient * 0.5)
        return F.binary_cross_entropy(F.sigmoid(self.last(h)), F.softmax(h[:, :2]))
