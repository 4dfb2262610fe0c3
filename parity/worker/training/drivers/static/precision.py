"""Precision in static programs. PIR casts while a program is built; the legacy IR rewrites it afterwards."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager

import numpy as np
import paddle
from paddle.amp.auto_cast import amp_initialize

from parity.errors import Unsupported
from parity.vocabulary import amp_level, compute_dtype
from parity.worker.training.job import Job

_COUNTERS = {"scale": "_loss_scaling", "good_steps": "_num_good_steps", "bad_steps": "_num_bad_steps"}


class Precision:
    """Plain float32 or float64, in which nothing is cast and the loss is not scaled."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def build_model(self, job: Job) -> Any:
        return job.build_model()

    def feed_dtype(self, array: np.ndarray) -> str:
        return self.dtype if array.dtype.kind == "f" or array.dtype == np.uint16 else array.dtype.name

    def auto_cast(self) -> ContextManager[None]:
        return contextlib.nullcontext()

    def decorate(self, optimizers: list, loss: Any) -> list:
        """What to call `backward` and `apply_gradients` on."""
        return optimizers

    def initialize(self, place: Any, test_program: Any) -> None:
        """Called once the startup program has run."""

    def scaler(self) -> dict[str, str]:
        """The names of the loss scaler's variables, by state key."""
        return {}


class Mixed(Precision):
    """AMP, or plain half precision, which is O2 without master weights or a loss scale."""

    def __init__(self, job: Job) -> None:
        self._pir, self._half = paddle.framework.in_pir_mode(), compute_dtype(job.precision)
        self._plain = amp_level(job.precision) is None
        self._level, self._lists = amp_level(job.precision) or "O2", dict(job.options.get("auto_cast", {}))
        self._scaling = job.scaler or {"init_loss_scaling": 1.0, "use_dynamic_loss_scaling": False}
        super().__init__(self._half if self._plain and self._pir else "float32")

    def build_model(self, job: Job) -> Any:
        model = job.build_model()
        if self._pir and self._level == "O2":
            amp_initialize([model], self._half, None)  # `paddle.amp.decorate` does this, but would need the optimizer
        return model

    def auto_cast(self) -> ContextManager[None]:
        if self._plain or not self._pir:
            return contextlib.nullcontext()
        return paddle.amp.auto_cast(level=self._level, dtype=self._half, **self._lists)

    def decorate(self, optimizers: list, loss: Any) -> list:
        if len(optimizers) > 1:
            raise Unsupported("static AMP decorates one optimizer, and this job has several")
        lists = paddle.static.amp.AutoMixedPrecisionLists(
            self._lists.get("custom_white_list"), self._lists.get("custom_black_list"), dtype=self._half
        )
        masters = self._level == "O2" and not self._plain
        self._amp = paddle.static.amp.decorate(
            optimizers[0], lists, level=self._level, dtype=self._half, master_weight=masters, **self._scaling
        )
        scale = self._scaling["init_loss_scaling"]
        if self._pir and (scale != 1 or self._scaling["use_dynamic_loss_scaling"]):
            # What GradScaler does under PIR, but for leaving the loss unscaled when the scale is fixed.
            constant = paddle.nn.initializer.Constant(scale)
            self._amp._loss_scaling = paddle.pir.core.create_persistable_value(
                "float32", [1], name="loss_scaling", initializer=constant
            )
            self._amp._scaled_loss = loss * self._amp._loss_scaling
        return [self._amp]

    def initialize(self, place: Any, test_program: Any) -> None:
        if not self._pir:
            self._amp.amp_init(place, test_program=test_program, use_fp16_test=True)

    def scaler(self) -> dict[str, str]:
        if self._half != "float16" or self._plain:
            return {}
        counters = {f"scaler/{key}": getattr(self._amp, attribute, None) for key, attribute in _COUNTERS.items()}
        return {key: variable.name for key, variable in counters.items() if variable is not None}


def precision_of(job: Job) -> Precision:
    return Precision(job.precision) if job.precision in ("float32", "float64") else Mixed(job)
