"""Sharing a batch out between a model and its loss, by what their signatures ask for."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Sequence

import paddle

from parity.errors import UsageError


class Objective:
    """`keys` are those of a batch that was a dict. One that names a parameter goes to it; the rest go in order."""

    def __init__(self, model: paddle.nn.Layer, loss: Callable | None, width: int, keys: Sequence[str] = ()) -> None:
        self.model = model
        self.loss: Any = loss() if inspect.isclass(loss) else loss
        self._keys = list(keys) or [""] * width
        self._of_model, self._of_loss = _Parameters(model, 0), _Parameters(self.loss, 1)
        needed = self._of_model.required(default=1)
        labels_needed = 0 if self.loss is None else self._of_loss.required(default=min(width, 2) - 1)
        if max(needed, labels_needed) > width:
            raise UsageError(f"a batch has {width} arrays, but the model takes {needed} and the loss {labels_needed}")
        self._labels = self._share_of_loss(labels_needed)
        self._inputs = self._share_of_model(needed)
        self.description = ""  # what was taken as the loss, once it has been called

    def __call__(self, batch: Sequence, forward: Callable | None = None) -> tuple[dict, Any]:
        """The scalar losses, with their total under "loss", and the model's output. `forward` takes its inputs."""
        inputs = self.inputs_of(batch)
        output = forward(*inputs) if forward else self.apply(self.model, inputs)
        value = output if self.loss is None else self.loss_of(output, batch)
        source = "the model's output" if self.loss is None else self._loss_call()
        if isinstance(value, (tuple, list)) and value and _is_tensor(value[0]) and not len(value[0].shape):
            value, source = value[0], f"the first of {source}"
        parts = value if isinstance(value, dict) else {"loss": value}
        if not parts or not all(map(_is_tensor, parts.values())):
            raise UsageError(f"a loss must be a tensor or a dict of tensors, not {type(value).__name__}; pass `loss=`")
        losses = {name if name == "loss" else f"loss/{name}": _scalar(part) for name, part in parts.items()}
        if "loss" not in losses:
            first, *rest = losses.values()
            losses["loss"], source = sum(rest, first), f"the sum of {', '.join(map(str, parts))} in {source}"
        elif len(parts["loss"].shape):
            source = f"the mean of {source}, of shape {list(parts['loss'].shape)}"
        self.description = source
        return losses, output

    def inputs_of(self, batch: Sequence) -> list:
        return [batch[i] for i in self._inputs]

    def labels_of(self, batch: Sequence) -> list:
        return [batch[i] for i in self._labels]

    def apply(self, model: Callable, inputs: Sequence) -> Any:
        """Call the model, or something that stands for it, on `inputs_of` a batch."""
        args, kwargs = self._of_model.bind([self._keys[i] for i in self._inputs], inputs)
        return model(*args, **kwargs)

    def loss_of(self, output: Any, batch: Sequence) -> Any:
        args, kwargs = self._of_loss.bind([self._keys[i] for i in self._labels], self.labels_of(batch))
        return self.loss(output, *args, **kwargs)

    def _share_of_loss(self, labels_needed: int) -> list[int]:
        """The arrays that it names, and then the last ones, those that the model does not name before those it does."""
        named = [i for i, key in enumerate(self._keys) if key in self._of_loss.names]
        others = [i for i in reversed(range(len(self._keys))) if i not in named]
        others.sort(key=lambda i: self._keys[i] in self._of_model.names)
        filled = sum(self._keys[i] in self._of_loss.without_default for i in named)
        return sorted(named + others[: max(labels_needed - filled, 0)])

    def _share_of_model(self, needed: int) -> list[int]:
        """The arrays that go to the model: all that the loss does not take, and as many others as it needs."""
        own = [i for i, key in enumerate(self._keys) if i not in self._labels or key in self._of_model.without_default]
        return sorted(own + [i for i in self._labels if i not in own][: max(needed - len(own), 0)])

    def _loss_call(self) -> str:
        name = getattr(self.loss, "__name__", type(self.loss).__name__)
        return f"{name}({', '.join(['output', *(self._keys[i] or f'batch[{i}]' for i in self._labels)])})"


class _Parameters:
    """The parameters of a function or a Layer, after the first `skipped`."""

    def __init__(self, function: Any, skipped: int) -> None:
        try:
            every = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
        except (TypeError, ValueError):  # it is written in C++, or there is none
            every = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        self._positional = [
            parameter for parameter in every[skipped:] if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        by_name = [
            parameter
            for parameter in every[skipped:]
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        self.names = [parameter.name for parameter in by_name]
        self.without_default = [parameter.name for parameter in by_name if parameter.default is parameter.empty]
        self._kinds = {parameter.kind for parameter in every}
        self._is_open = inspect.Parameter.VAR_POSITIONAL in self._kinds

    def required(self, default: int) -> int:
        return default if self._is_open else sum(parameter.default is parameter.empty for parameter in self._positional)

    def bind(self, keys: Sequence[str], values: Sequence) -> tuple[list, dict]:
        """Named values go by keyword. The others take the free places in order, and after those `**kwargs`."""
        kwargs = {key: value for key, value in zip(keys, values) if key in self.names}
        unnamed = [(key, value) for key, value in zip(keys, values) if key not in self.names]
        args = []
        for parameter in self._positional:
            if unnamed:
                args.append(kwargs.pop(parameter.name) if parameter.name in kwargs else unnamed.pop(0)[1])
        if inspect.Parameter.VAR_KEYWORD in self._kinds and not self._is_open and all(key for key, _ in unnamed):
            return args, {**kwargs, **dict(unnamed)}
        return args + [value for _, value in unnamed], kwargs


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "stop_gradient")


def _scalar(loss: Any) -> Any:
    if "16" in str(loss.dtype):  # a scaled half-precision loss would overflow
        loss = paddle.cast(loss, "float32")
    return loss.mean() if len(loss.shape) else loss
