"""An eager run's checkpoint: the files that users write, with `paddle.save` and `paddle.load`."""

from __future__ import annotations

import os
import pickle
from typing import Any, Sequence

import paddle

from parity.errors import BadCheckpoint
from parity.worker import device
from parity.worker.training.tensors import flatten

_RANDOM = "random.pickle"
_MOST = 8  # keys to name in one complaint


def save(folder: str, model: Any, optimizers: Sequence, scaler: Any) -> None:
    for name, owner in _owners(model, optimizers, scaler).items():
        paddle.save(owner.state_dict(), os.path.join(folder, name))
    save_random(folder)


def save_random(folder: str) -> None:
    with open(os.path.join(folder, _RANDOM), "wb") as file:
        pickle.dump({device.current().type: paddle.get_rng_state()}, file)


def load(folder: str, model: Any, optimizers: Sequence, scaler: Any) -> list[str]:
    """Returns the keys that were loaded, but that saving again at once would lose."""
    lost = []
    for name, owner in _owners(model, optimizers, scaler).items():
        stored = read(os.path.join(folder, name))
        keys = list(flatten(stored, name))
        if owner is model:
            require_match(name, stored, model.state_dict())
        (owner.load_state_dict if owner is scaler else owner.set_state_dict)(stored)
        held = flatten(owner.state_dict(), name)
        lost += [key for key in keys if key not in held][:_MOST]
    load_random(folder)
    return lost


def load_random(folder: str) -> None:
    with open(os.path.join(folder, _RANDOM), "rb") as file:
        generators = pickle.load(file).get(device.current().type)  # one kind of device cannot use another's
    if generators:
        paddle.set_rng_state(generators)


def read(path: str) -> dict:
    try:
        return paddle.load(path)
    except Exception as error:
        problem = f"is truncated or damaged ({type(error).__name__})" if os.path.exists(path) else "is missing"
        raise BadCheckpoint(f"the checkpoint's {os.path.basename(path)} {problem}") from error


def _owners(model: Any, optimizers: Sequence, scaler: Any) -> dict:
    owners = {
        "model.pdparams": model,
        **{f"optimizer{index}.pdopt": optimizer for index, optimizer in enumerate(optimizers)},
    }
    return {**owners, "scaler.pdscaler": scaler} if scaler else owners


def require_match(file: str, stored: dict, requested: dict) -> None:
    """Raise if a checkpoint does not fit the model. Paddle only warns of that, and trains on."""
    problems = [f"it lacks {key}" for key in requested if key not in stored]
    problems += [f"the model has no {key}" for key in stored if key not in requested]
    problems += [
        f"{key} has shape {list(stored[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in requested.items()
        if key in stored and list(stored[key].shape) != list(tensor.shape)
    ]
    if problems:
        raise BadCheckpoint(f"the checkpoint's {file} does not match the model: {'; '.join(problems[:_MOST])}")
