"""Models to export. Run as a script, it saves each in the working folder."""

import paddle
from paddle import nn
from paddle.static import InputSpec


def classifier():
    trunk = [nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Hardswish(), nn.AdaptiveAvgPool2D(1), nn.Flatten()]
    return nn.Sequential(*trunk, nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 5))


class Deciding(nn.Layer):
    """It has a branch, a loop, a ranking of tied scores, and an output whose size depends on the values."""

    def forward(self, scores, rounds):
        if scores.mean() > 0:
            scores = scores * 2
        count = paddle.zeros([], "int64")
        while count < rounds.sum():
            scores, count = paddle.tanh(scores), count + 1
        return scores.argmax(-1), paddle.topk(nn.functional.relu(scores), 6)[1], paddle.nonzero(scores > 0.25)


def save_in_paddle_2s_format(prefix):
    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard(), paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        image = paddle.static.data("image", [None, 3, None, None])
        model, executor = classifier(), paddle.static.Executor(paddle.CPUPlace())
        model.eval()
        scores = model(image)
        executor.run(paddle.static.default_startup_program())
        paddle.static.save_inference_model(prefix, [image], [scores], executor)


if __name__ == "__main__":
    paddle.seed(0)
    paddle.jit.save(classifier(), "new/model", [InputSpec([None, 3, None, None], name="image")])
    specs = [InputSpec([None, 6], name="scores"), InputSpec([2], "int64", "rounds")]
    paddle.jit.save(paddle.jit.to_static(Deciding(), specs, full_graph=True), "deciding/model")
    save_in_paddle_2s_format("old/model")
