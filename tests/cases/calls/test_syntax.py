import math

import pytest

from parity.cases.calls.apis import declarations
from parity.cases.calls.syntax import Line, parse, read
from parity.errors import UsageError

TANH = 'paddle.tanh(Tensor([2, 3],"float32"), )'


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("list[1,-2,]", [1, -2]),
        ("list[]", []),
        ("list[list[0,1,],tuple(2,),]", [[0, 1], (2,)]),
        ("tuple(slice(None,-1,2),Ellipsis,None,)", (slice(None, -1, 2), ..., None)),
        ("complex(1.0,-math.inf)", complex(1, -math.inf)),
        ("1.5-2j", 1.5 - 2j),
        ("Dtype(float16)", "float16"),
        ("VarType(FP32)", "float32"),
        ("type(numpy.bool_)", "bool"),
        ('"BFloat16"', "bfloat16"),
        ("Place(gpu:0)", None),
        ("paddle.Size([4, 6])", [4, 6]),
        ('"list[Place(x)]"', "list[Place(x)]"),
        ("1e-05", 1e-5),
        ("False", False),
    ],
)
def test_values(text, value):
    made = parse(f"paddle.f({text}, key={text}, )")
    assert (made.args, made.kwargs) == ((value,), {"key": value})


def test_tensors():
    made = parse(
        'paddle.f(Tensor([],"FP16"), Tensor(paddle.Size([0, 2]),"uint16",place=Place(cpu)), '
        'Tensor([2, 3],"int64",is_contiguous=False,strides=[1, 2]), nan)'
    )
    assert [(argument.shape, argument.dtype, argument.layout) for argument in made.args[:3]] == [
        ((), "float16", "contiguous"),
        ((0, 2), "bfloat16", "contiguous"),
        ((2, 3), "int64", "transposed"),
    ]
    assert math.isnan(made.args[3])


@pytest.mark.parametrize(
    "arguments",
    [
        "open('made', 'w')",
        "2 ** 10",
        "[x for x in (1,)]",
        "*list[1,]",
        "a=1, a=2",
        "1)(2",
        "1); f(2",
        'Tensor([-1],"float32")',
        'Tensor([1],"float33")',
        'Tensor([1],"O1")',
        "list[" * 500 + "]" * 500,
        "\0",
    ],
    ids=lambda text: repr(text[:24]),
)
def test_anything_else_is_refused_and_not_evaluated(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError):
        parse(f"paddle.f({arguments})")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_lines_keep_their_numbers_however_the_file_was_saved(tmp_path, encoding, newline):
    file = tmp_path / "我的 calls.txt"
    file.write_bytes(newline.join([f" {TANH}\t", "", "# 注释", TANH, "oops"]).encode(encoding))
    assert read(file) == [Line(1, TANH), Line(5, "oops")]


def test_a_file_with_no_call_is_bad_usage(tmp_path):
    (tmp_path / "empty.txt").write_text("\n")
    with pytest.raises(UsageError, match="has no line such as"):
        read(tmp_path / "empty.txt")
    with pytest.raises(UsageError, match="cannot read"):
        read(tmp_path / "absent.txt")


def test_only_tensor_computations_have_declarations():
    same = {"Tensor.sum": "sum", "Tensor.add_": "add", "Tensor.mod": "remainder", "Tensor.__and__": "bitwise_and"}
    assert {api: declarations(api)[0].api for api in same} == same
    others = ["save", "load", "seed", "jit.save", "hub.load", "optimizer.Adam", "_C_ops.norm", "Tensor.__class__"]
    assert not any(map(declarations, [*others, "utils.os.remove", "distributed.split"]))
