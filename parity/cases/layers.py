"""The `nn` layers that are checked, each with the shapes that it takes and gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parity.cases.domains import Domain, Shape, between, drawn, indices, real
from parity.cases.op import Tensor, tensor
from parity.cases.training import Data, Workload, shipped


@dataclass(frozen=True, eq=False)
class Layer:
    api: str  # its name in `paddle.nn`
    args: Sequence[Any]
    takes: Sequence[Tensor]
    gives: Sequence[Shape]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def autocast(self) -> bool:
        """Whether it has a product that AMP casts. Alone, any other layer would stay in float32."""
        return self.api in ("Linear", "Conv1D", "Conv2D") or self.api.endswith(("Cell", "Attention", "coderLayer"))

    def workload(self, training: bool) -> Workload:
        """One step of SGD: a device that hides its gradients shows them in the update."""
        model = shipped(
            "layers:OneLayer",
            api=self.api,
            args=self.args,
            kwargs=dict(self.kwargs),
            takes=[taken.shape if taken.grad and not taken.dtype else None for taken in self.takes],
            gives=self.gives,
            training=training,
            backward=training or self.api not in _RECURRENT,  # the rnn kernel saves nothing for one in eval mode
        )
        optimizer = shipped("common:optimizer", kind="SGD", learning_rate=0.125)
        scaler = {"init_loss_scaling": 8.0}
        return Workload(self.api, model, None, optimizer, self._data, steps=1, scaler=scaler, numpy_weights=False)

    def _data(self, random: np.random.Generator) -> Data:
        return Data([tuple(taken.domain.draw(random, taken.shape, taken.dtype or "float64") for taken in self.takes)])


def layer(api: str, *args: Any, takes: Any, gives: Any = None, **kwargs: Any) -> Layer:
    """`takes` and `gives` are one or a list. An input is a shape or a `tensor`; by default the output is like it."""
    inputs = [taken if isinstance(taken, Tensor) else tensor(*taken) for taken in _listed(takes)]
    return Layer(api, args, inputs, _listed(inputs[0].shape if gives is None else gives), kwargs)


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def labels(*shape: int, domain: Domain = real) -> Tensor:
    return tensor(*shape, domain=domain, grad=False)


_RECURRENT = ("SimpleRNN", "GRU", "LSTM")
ROWS, SEQUENCE, SIGNAL, IMAGE, VOLUME = (6, 10), (3, 5, 8), (3, 4, 11), (3, 4, 7, 6), (2, 4, 3, 5, 4)
STATE = (3, 6)
# No two are near, so that a maximum is the same one in any precision.
apart = drawn(
    lambda random, shape: (random.permuted(np.indices(shape)[-1] + 6 * np.indices(shape)[-2], axis=-1) - 20.5) / 8
)

LAYERS = [
    layer("Linear", 10, 7, takes=ROWS, gives=(6, 7)),
    layer("Bilinear", 10, 4, 3, takes=[ROWS, (6, 4)], gives=(6, 3)),
    layer("Embedding", 9, 8, padding_idx=2, takes=labels(3, 7, domain=indices(9)), gives=(3, 7, 8)),
    # Convolution
    layer("Conv1D", 4, 6, 3, dilation=2, takes=SIGNAL, gives=(3, 6, 7)),
    layer("Conv2D", 4, 6, 3, stride=2, padding=1, groups=2, takes=IMAGE, gives=(3, 6, 4, 3)),
    layer("Conv3D", 4, 3, 2, takes=VOLUME, gives=(2, 3, 2, 4, 3)),
    layer("Conv1DTranspose", 4, 3, 3, stride=2, takes=SIGNAL, gives=(3, 3, 23)),
    layer("Conv2DTranspose", 4, 3, 3, stride=2, padding=1, takes=IMAGE, gives=(3, 3, 13, 11)),
    # Pooling and resizing
    layer("MaxPool2D", 3, 2, 1, takes=tensor(*IMAGE, domain=apart), gives=(3, 4, 4, 3)),
    layer("AvgPool1D", 3, 2, takes=SIGNAL, gives=(3, 4, 5)),
    layer("AvgPool2D", 3, 2, 1, takes=IMAGE, gives=(3, 4, 4, 3)),
    layer("AdaptiveAvgPool2D", (3, 4), takes=IMAGE, gives=(3, 4, 3, 4)),
    layer("Upsample", size=[10, 9], mode="bilinear", takes=IMAGE, gives=(3, 4, 10, 9)),
    layer("PixelShuffle", 2, takes=IMAGE, gives=(3, 1, 14, 12)),
    layer("Pad2D", [1, 2, 0, 1], mode="reflect", takes=IMAGE, gives=(3, 4, 8, 9)),
    # Normalisation
    layer("BatchNorm1D", 4, takes=SIGNAL),
    layer("BatchNorm2D", 6, momentum=0.75, data_format="NHWC", takes=IMAGE),
    layer("BatchNorm3D", 4, epsilon=1e-3, takes=VOLUME),
    layer("LayerNorm", 8, takes=SEQUENCE),
    layer("GroupNorm", 2, 4, takes=IMAGE),
    layer("InstanceNorm2D", 4, takes=IMAGE),
    layer("LocalResponseNorm", 3, alpha=0.5, takes=IMAGE),
    # Activations and dropout
    layer("PReLU", 4, takes=IMAGE),
    layer("GELU", takes=ROWS),
    layer("Silu", takes=ROWS),
    layer("Softmax", axis=1, takes=SEQUENCE),
    layer("LogSoftmax", takes=ROWS),
    layer("Dropout", 0.25, mode="downscale_in_infer", takes=ROWS),
    # Recurrence and attention
    layer("SimpleRNN", 8, 6, takes=SEQUENCE, gives=[(3, 5, 6), (1, *STATE)]),
    layer("GRU", 8, 6, direction="bidirect", takes=SEQUENCE, gives=[(3, 5, 12), (2, *STATE)]),
    layer("LSTM", 8, 6, num_layers=2, takes=SEQUENCE, gives=[(3, 5, 6), (2, *STATE), (2, *STATE)]),
    layer("GRUCell", 8, 6, takes=[(3, 8), STATE], gives=[STATE] * 2),
    layer("LSTMCell", 8, 6, takes=(3, 8), gives=[STATE] * 3),
    layer("MultiHeadAttention", 8, 2, dropout=0.125, takes=[SEQUENCE, (3, 4, 8), (3, 4, 8)]),
    layer("TransformerEncoderLayer", 8, 2, 16, activation="gelu", takes=SEQUENCE),
    layer("TransformerDecoderLayer", 8, 2, 16, activation="gelu", normalize_before=True, takes=[SEQUENCE, (3, 4, 8)]),
    # Losses and distances
    layer("CrossEntropyLoss", takes=[ROWS, labels(6, domain=indices(10))], gives=()),
    layer("BCEWithLogitsLoss", takes=[ROWS, labels(*ROWS, domain=between(0, 1))], gives=()),
    layer("SmoothL1Loss", reduction="none", takes=[ROWS, labels(*ROWS)]),
    layer("KLDivLoss", reduction="none", takes=[ROWS, labels(*ROWS, domain=between(0, 1))]),
    layer("CosineSimilarity", takes=[ROWS, ROWS], gives=(6,)),
]
