"""Users' models. A comment marks the line that is to be blamed."""

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed.fleet.utils import recompute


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


class Faint(Branch):
    """Its fault is in a branch that starts at zero, under recompute, after a batch norm and before a cast."""

    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.BatchNorm1D(6), self.create_parameter([6], is_bias=True)
        self.other = nn.Linear(6, 6)

    def block(self, h):
        y = self.norm(self.other(h)) * 1
        y[0].scale_(2)  # Faint
        return F.softmax(y.astype("float32")).astype(h.dtype)

    def forward(self, x):
        h = self.first(x)
        return self.last(h + 1e-3 * self.gain * recompute(self.block, h))


class Inheriting(Branch):
    def forward(self, x):
        h = super().sublayers()[0].bias * 0 + paddle.tanh(self.first(x)) + 1
        if self.training:
            h = h * 2
            y = h if h.sum() > 0 else h * 2  # Inheriting
            h = y * 1.5 + h.exp()
        return self.last(h)


class Rotating(Branch):
    def forward(self, x):
        z = paddle.as_complex(self.first(x).reshape([8, 3, 2]))
        return self.last(paddle.as_real(z * z).reshape([8, 6]))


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
        h = h / (top + 1) + frozen + Round.apply(h * 2) + h / (float(h.mean()) + 1)
        h.register_hook(lambda gradient: gradient * 0.5)
        return F.binary_cross_entropy(F.sigmoid(self.last(h)), F.softmax(h[:, :2]))


class OnKinks(Branch):
    def forward(self, x):
        h = self.first(x)
        h = h + (h.round() - h).detach()
        return self.last(F.relu(h) + h.max())
