import json

import numpy as np
import pytest

from parity.cli import main
from parity.curves.reading import read
from parity.report.document import Report

STEPS = np.arange(2000)
LOSS = 0.5 + 2 * np.exp(-STEPS / 500)
LOGS = {
    "PaddleClas": (
        "ppcls INFO: [Train][Epoch 1/2][Iter: 0/20]lr(Cosine): 0.1, CELoss: 9.0, loss: 3.5, a: 1s\n"
        "ppcls INFO: [Eval][Epoch 1][Iter: 0/4]CELoss: 7.0, loss: 7.0\n"
        "ppcls INFO: [Train][Epoch 2/2][Iter: 9/20]lr(Cosine): 0.1, CELoss: 9.0, loss: nan, a: 1s\n",
        [0, 29],
    ),
    "PaddleDetection": (
        "ppdet.engine INFO: Epoch: [0] [ 0/20] learning_rate: 0.01 loss_cls: 9.0 loss: 3.5 eta: 0:01\n"
        "ppdet.engine INFO: Epoch: [1] [ 9/20] learning_rate: 0.01 loss_cls: 9.0 loss: nan eta: 0:01\n",
        [0, 29],
    ),
    "PaddleSeg": (
        "2025-01-02 10:00:00 [INFO]\t[TRAIN] epoch: 1, iter: 10/99, loss: 3.5, lr: 0.01 | ETA 00:01:00\n"
        "2025-01-02 10:00:00 [INFO]\t[TRAIN] epoch: 1, iter: 20/99, loss: 8.0, lr: 0.01 | ETA 00:01:00\n"
        "2025-01-02 10:00:00 [INFO]\t[TRAIN] epoch: 1, iter: 30/99, loss: 8.0, lr: 0.01 | ETA 00:01:00\nresumed\n"
        "2025-01-02 10:00:00 [INFO]\t[TRAIN] epoch: 1, iter: 20/99, loss: nan, lr: 0.01 | ETA 00:01:00\n",
        [9, 19],
    ),
    "PaddleOCR": (
        "[2025/01/02 10:00:00] ppocr INFO: epoch: [1/5], global_step: 10, lr: 0.001, loss: 3.5, loss_maps: 9.0\n"
        "[2025/01/02 10:00:00] ppocr INFO: epoch: [2/5], global_step: 20, lr: 0.001, loss: nan, loss_maps: 9.0\n",
        [9, 19],
    ),
    "PaddleNLP": (
        "\x1b[32m[2025-01-02] [    INFO]\x1b[0m - loss: 3.5, learning_rate: 1e-05, global_step: 10\x1b[0m\n"
        "[2025-01-02] [    INFO] - eval_loss: 7.0, global_step: 10\n"
        "[2025-01-02] [    INFO] - loss: nan, learning_rate: 1e-05, global_step: 20\n",
        [9, 19],
    ),
    "Model.fit": (
        "Epoch 1/2\nstep 10/20 [==>...] - loss: 3.5000 - 2ms/step\b\b\rEval begin...\nstep 4/4 - loss: 7.0 - 1ms/step\n"
        "Epoch 2/2\nstep 10/20 - loss: [nan] - acc: 0.1 - 2ms/step\n",
        [9, 29],
    ),
}
TABLES = {
    "plain": b"step,loss\n1000,3.5\n2000,nan\n",
    "from Excel": b'\xef\xbb\xbf"Step","lr","Train Loss"\r\n"1,000",0.1,3.5\r\n1500,0.1,\r\n2000,0.1,#NUM!\r\n,,\r\n',
    "with decimal commas": b"sep=;\nstep;loss\n1000;3,5\n2000;NaN",
    "with a title": b"Run 7, on the NPU\n\nstep,loss\n1000.000,3.5\n2000.000,nan\n",
    "from TensorBoard": b"Wall time,Step,Value\n1.7e9,1000,3.5\n1.8e9,2000,nan\n",
}


def noisy(seed, share=0.001):
    return LOSS * (1 + share * np.random.default_rng(seed).standard_normal(len(LOSS)))


@pytest.fixture
def curves(tmp_path, capsys):
    def run(own, *references, options=(), every=(1, 1, 1)):
        files = [tmp_path / f"{number}.csv" for number in range(1 + len(references))]
        for file, losses, interval in zip(files, (own, *references), every, strict=False):
            rows = (f"{step},{loss:.8f}\n" for step, loss in list(enumerate(losses))[::interval])
            file.write_text("step,loss\n" + "".join(rows))
        status = main(["curves", str(files[0]), *(f"--reference={file}" for file in files[1:]), *options])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("suite", LOGS)
def test_a_log_gives_its_training_steps_from_where_it_last_resumed(suite, tmp_path):
    (file := tmp_path / "train.log").write_text(LOGS[suite][0])
    curve = read(file)
    assert (curve.source, curve.steps.tolist(), str(curve.values)) == (f"a {suite} log", LOGS[suite][1], "[3.5 nan]")


@pytest.mark.parametrize("table", TABLES)
def test_a_table_is_read_as_spreadsheets_save_it(table, tmp_path):
    (file := tmp_path / "run.csv").write_bytes(TABLES[table])
    assert (read(file).steps.tolist(), str(read(file).values)) == ([1000, 2000], "[3.5 nan]")


def test_an_option_picks_another_series(tmp_path):
    (file := tmp_path / "train.log").write_text(LOGS["PaddleDetection"][0])
    assert read(file, "loss_cls").values.tolist() == [9, 9]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.log", b"hello\n", "no training step"),
        ("a.csv", "step,loss\n1,2\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", b"1,2\n2,3\n", "names its columns"),
        ("a.csv", b"step,loss\n1,2,5\n", "row 2: it has more cells"),
        ("a.csv", b"step,loss\nx,2\n", "row 2: its 'step' is not a whole number"),
        ("a.csv", b"step,loss\n1,high\n", "'high'"),
        ("a.csv", b"step,loss_a,loss_b\n1,2,3\n", "--series: loss_a, loss_b"),
        ("a.csv", b"step,loss\n7,2\n8,2\n", "too few steps in common"),
        ("a.csv", b"step,lr,loss\n1,0.1,\n2,0.1,\n", "--series: lr"),
        ("a.json", b"{}", "is not a report"),
    ],
)
def test_a_bad_file_is_status_4_with_its_cause(name, content, message, tmp_path, capsys):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "b.csv").write_text("step,loss\n1,2\n2,2\n")
    assert main(["curves", str(tmp_path / name), "--reference", str(tmp_path / "b.csv")]) == 4
    assert message in capsys.readouterr().err


def test_honest_runs_stay_within_the_noise_at_any_intervals(curves):
    assert {curves(noisy(seed), noisy(seed + 1), noisy(seed + 2))[0] for seed in range(0, 60, 3)} == {0}
    assert curves(noisy(0), noisy(1), noisy(2), every=(10, 25, 1))[0] == 0


def test_a_drift_is_told_from_scatter_and_from_a_lost_loss_each_with_its_step(curves):
    late = STEPS >= 1200
    runs = {
        "a steady drift": noisy(0) * (1 + 0.01 * late),
        "scatter": np.where(late, noisy(0, 0.05), noisy(0)),
        "a loss that is not finite": np.where(late, np.nan, noisy(0)),
    }
    for departure, run in runs.items():
        status, said = curves(run, noisy(1), noisy(2))
        step = int(said.partition("at step ")[2].partition(":")[0])
        assert status == 1 and f": {departure}\n" in said and f"--start {step} " in said and 1200 <= step < 1300


def test_a_mishap_in_a_reference_excuses_little(curves):
    def spoiled(losses, steps, value):
        return np.where(np.isin(STEPS, steps), value, losses)

    once = spoiled(noisy(2), [7], np.inf)
    assert [curves(spoiled(noisy(0), STEPS[9:end], np.nan), noisy(1), once)[0] for end in (10, -1)] == [0, 1]
    assert curves(noisy(0) * (1 + 0.3 * (STEPS > 600)), noisy(1), spoiled(noisy(2), [20], 75))[0] == 1
    assert curves(noisy(0), noisy(1), spoiled(noisy(2), STEPS[800:], np.nan))[0] == 4
    assert curves(noisy(0)[:3], noisy(1), noisy(2))[0] == 5


def test_references_that_show_no_noise_decide_nothing(curves):
    assert curves(noisy(0), noisy(1))[0] == curves(2 * LOSS, LOSS)[0] == 5
    assert [curves(LOSS * 1.005, LOSS, options=[f"--rtol={rtol}"])[0] for rtol in (0.01, 0.001)] == [0, 1]
    status, said = curves(np.where(STEPS > 1500, noisy(0, 0.01), LOSS), LOSS, noisy(1, 1e-7))
    assert status == 5 and "never parted" in said


def test_a_watched_runs_report_gives_the_mean_of_its_ranks_and_its_own_command(tmp_path, capsys, make_result):
    for name, factor in {"run": 1.05, "a": 1.0, "b": 1.0001}.items():
        ranks = [{"rank": rank, "losses": [[step, factor * (1 + rank)] for step in range(9)]} for rank in (0, 1)]
        account = {"command": ["python", "my train.py"], "ranks": ranks}
        Report({"named": ["npu"], "watch": account}, [make_result()]).save(tmp_path / name)
    assert read(tmp_path / "a").values.tolist() == [1.5] * 9
    references = [f"--reference={tmp_path / name}" for name in "ab"]
    assert main(["curves", str(tmp_path / "run"), *references, f"--report={tmp_path / 'out'}"]) == 1
    assert "parity watch --device npu --start 0 --stop -- python 'my train.py'" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "report.json").read_text())["results"][0]["cause"] == "a steady drift"
    assert main(["curves", str(tmp_path / "run"), *references, references[0]]) == 4


def test_references_that_would_let_a_doubled_loss_pass_decide_nothing(curves):
    status, output = curves(noisy(0), noisy(1), 2 * noisy(2))
    assert status == 5 and "doubled loss" in output and "other weights" in output
