"""The baseline of training parity: conv_softmax with a reload, on both devices, in one plain script."""

import os
import tempfile

import numpy as np
import paddle

from parity.worker.training.models.conv_softmax import ConvSoftmax

random = np.random.default_rng(0)
image, label = random.random((32, 3, 10, 10), "float32"), random.integers(0, 10, (32, 1))


def train(device, folder):
    paddle.set_device(device)
    losses = []
    for _ in range(2):
        with paddle.utils.unique_name.guard():
            model = ConvSoftmax()
            optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
            model.set_state_dict(paddle.load(f"{folder}/a.pdparams") if losses else START)
            if losses:
                optimizer.set_state_dict(paddle.load(f"{folder}/a.pdopt"))
            for _ in range(100):
                loss = model(paddle.to_tensor(image), paddle.to_tensor(label)).mean()
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
                losses.append(float(loss))
            paddle.save(model.state_dict(), f"{folder}/a.pdparams")
            paddle.save(optimizer.state_dict(), f"{folder}/a.pdopt")
    return losses


START = {name: value.numpy() for name, value in ConvSoftmax().state_dict().items()}
with tempfile.TemporaryDirectory() as folder:
    np.testing.assert_allclose(train(os.environ["PARITY_SIM_TYPE"], folder), train("cpu", folder), atol=0.01)
