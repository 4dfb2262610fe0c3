"""A program as a script that needs only Paddle and NumPy. A worker runs the same text that a reproducer holds."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from parity.judge.compare import Expected
from parity.programs.program import JIT_LOAD, PREDICTOR, Call, Program, is_buffer, is_float

DECLARED = "declared "  # begins the name of a result that is zeros of the shape and dtype that a graph has inferred
# Each is defined in a script only if that calls it.
_HELPERS = {
    "tensor": """
def tensor(values, dtype, grad=False):
    return paddle.to_tensor(values, dtype, stop_gradient=not grad)
""",
    "parameter": """
def parameter(values, dtype, grad=False):
    initializers = paddle.nn.initializer
    start = initializers.Constant() if paddle.in_dynamic_mode() else initializers.Assign(np.array(values))
    weight = paddle.create_parameter(np.shape(values), dtype, attr=paddle.ParamAttr(None, start, trainable=grad))
    if paddle.in_dynamic_mode():
        weight.set_value(paddle.to_tensor(values, dtype))
    return weight
""",
    "loss": """
def loss(outputs, shapes):
    terms = []
    for i, (y, shape) in enumerate(zip(outputs, shapes)):
        if not y.stop_gradient and paddle.is_floating_point(y):
            weights = (np.arange(np.prod(shape, dtype=int)).reshape(shape) * 5 + i) % 7 / 4 - 0.625
            terms.append((y * paddle.assign(np.array(weights, "float32")).astype(y.dtype)).sum())
    return sum(terms[1:], terms[0]) if terms else None
""",
    "backward": """
def backward(outputs):
    total = loss(outputs, [y.shape for y in outputs])
    if total is not None:
        total.backward()
""",
    "declared": """
def declared(value, result):
    sizes = [*result.shape, 1, 1, 1, 1, 1]
    return paddle.zeros([sizes[axis] if size < 0 else size for axis, size in enumerate(value.shape)], value.dtype)
""",
}


def script(program: Program, mode: str, predictor: Sequence[str] = ()) -> str:
    """The source of `Model`, and of `run`, which makes the calls and returns each result by its name.

    `predictor` has the lines that configure one for the device.
    """
    run = _in_static_mode(program) if mode == "static" else _in_dynamic_mode(program, mode, predictor)
    text = "\n".join([*_model(program), "", "def run():", *_indented(run)])
    for name, helper in reversed(_HELPERS.items()):
        text = f"{helper.lstrip()}\n{text}" if f" {name}(" in text or f"[{name}(" in text else text
    modules = "tempfile, " * ("tempfile." in text) + "numpy as np, paddle, paddle.nn.functional as F"
    return f"import {modules}\ninf = np.inf\n\n{text}\n"


def judged_results(program: Program, mode: str, results: Sequence[Expected]) -> list[Expected]:
    """Those of the truth's results that the script returns in this mode, and what a graph must declare."""
    if program.export or mode == "static":  # only what is fetched can be seen
        seen = ("output", "gradient" if mode == "static" else "gradient of x")
        results = [want for want in results if want.name.startswith(seen)]
    last = f" of call {len(program.calls) - 1}"
    outputs = [want for want in results if want.name.startswith("output") and want.name.endswith(last)]
    declared = [Expected(DECLARED + want.name, want.dtype, np.zeros_like(want.value)) for want in outputs]
    return [*results, *(declared if _declares(program, mode) else ())]


def _declares(program: Program, mode: str) -> bool:
    return mode in ("to_static", "static") and not program.export and not program.calls[-1].amp


def _model(program: Program) -> Iterator[str]:
    yield "class Model(paddle.nn.Layer):"
    if program.state:
        yield from ("    def __init__(self):", "        super().__init__()")
    for name, array in program.state.items():
        arguments = _arguments(array, program.wants_gradient(name, array))
        if is_buffer(name):
            yield f"        self.register_buffer({name.removeprefix('self.')!r}, tensor({arguments}))"
        else:
            yield f"        {name} = parameter({arguments})"
    yield f"    def forward({', '.join(['self', *program.inputs])}):"
    yield from _indented([*program.body.splitlines(), f"return [{', '.join(program.outputs)}]"], 2)


def _in_dynamic_mode(program: Program, mode: str, predictor: Sequence[str]) -> Iterator[str]:
    specs = f", {_specs(program)}" if program.export or program.open_sizes else ""
    wrapped = "{}" if mode == "eager" else f"paddle.jit.to_static({{}}{specs}, full_graph={mode != 'sot'})"
    yield f"model = {wrapped.format('Model()')}"
    if program.export:
        yield from ("folder = tempfile.TemporaryDirectory()", "paddle.jit.save(model, folder.name + '/model')")
    if program.export == JIT_LOAD:
        yield from ("model = paddle.jit.load(folder.name + '/model')", *["model.train()"] * program.has_gradients)
    elif program.export == PREDICTOR:
        yield from predictor
    results: dict[str, str] = {}
    for number, call in enumerate(program.calls):
        yield from _before(program, call, wrapped)
        inputs = {name: program.wants_gradient(name, array) for name, array in call.inputs.items()}
        tensors = (f"tensor({_arguments(call.inputs[name], grad)})" for name, grad in inputs.items())
        yield f"inputs{number} = [{', '.join(tensors)}]"
        yield from _called(program, call, number)
        results |= {f"output {i} of call {number}": f"outputs{number}[{i}]" for i in range(len(program.outputs))}
        for i, (name, grad) in enumerate(inputs.items()):
            results |= {} if program.export else {f"{name} after call {number}": f"inputs{number}[{i}]"}
            results |= {f"gradient of {name} in call {number}": f"inputs{number}[{i}].grad"} if grad else {}
    yield from (
        f"backward(outputs{number})" for number, call in enumerate(program.calls) if call.grad and call.deferred
    )
    for name, array in () if program.export else program.state.items():
        results[name] = name.replace("self", "model")
        results |= {f"gradient of {name}": f"{results[name]}.grad"} if program.wants_gradient(name, array) else {}
    for i in range(len(program.outputs)) if _declares(program, mode) else ():
        name = f"output {i} of call {len(program.calls) - 1}"
        results[DECLARED + name] = f"declared(model.forward.outputs[{i}], {results[name]})"
    yield from _returned(results)


def _before(program: Program, call: Call, wrapped: str) -> Iterator[str]:
    if call.before in ("train", "eval"):
        yield f"model.{call.before}()"
    elif call.before == "reload":
        yield "with tempfile.TemporaryDirectory() as folder:"
        yield "    paddle.save(model.state_dict(), folder + '/state')"
        yield f"    model = {wrapped.format('Model()')}"
        yield "    model.set_state_dict(paddle.load(folder + '/state'))"
    elif call.before:
        yield "for weight in model.parameters():"
        yield "    weight.clear_gradient(False)"
        yield f"model.to(dtype={call.dtype!r})" if call.before == "to" else "    weight.set_value(weight.detach() / 2)"


def _called(program: Program, call: Call, number: int) -> Iterator[str]:
    if program.export == PREDICTOR:
        yield f"for name, x in zip({program.inputs}, inputs{number}):"
        yield from ("    predictor.get_input_handle(name).copy_from_cpu(x.numpy())", "predictor.run()")
        yield f"outputs{number} = [predictor.get_output_handle(y).copy_to_cpu() for y in predictor.get_output_names()]"
        return
    contexts = ["paddle.no_grad()"] * (program.has_gradients and not call.grad)
    contexts += [f"paddle.amp.auto_cast(dtype={call.amp!r})"] * bool(call.amp)
    result = f"model(*inputs{number})"
    if program.export and len(program.outputs) == 1:  # a loaded model unpacks a list of one
        result = f"[{result}]"
    yield "".join(f"with {', '.join(contexts)}: " for _ in contexts[:1]) + f"outputs{number} = {result}"
    if call.amp:
        yield f"outputs{number} = [y.astype('float32') if y.is_floating_point() else y for y in outputs{number}]"
    if call.grad and not call.deferred:
        yield f"backward(outputs{number})"


def _in_static_mode(program: Program) -> Iterator[str]:
    first, last = program.calls[0], len(program.calls) - 1
    wanting = [name for name, array in {**first.inputs, **program.state}.items() if program.wants_gradient(name, array)]
    sources = [name.replace("self", "model") for name in wanting]
    yield "executor = paddle.static.Executor(paddle.set_device(paddle.get_device()))"
    yield "main, startup = paddle.static.Program(), paddle.static.Program()"
    yield "paddle.enable_static()"
    yield "with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):"
    lines = ["model = Model()"]
    for name, array in first.inputs.items():
        lines.append(f"{name} = paddle.static.data({name!r}, {_spec_shape(program, name)}, {array.dtype.name!r})")
        lines += [f"{name}.stop_gradient = False"] * (name in wanting)
    lines.append(f"outputs = model({', '.join(program.inputs)})")
    feeds = [", ".join(f"{name!r}: {_fed(array)}" for name, array in call.inputs.items()) for call in program.calls]
    lines += [f"feeds = [{', '.join(f'{{{feed}}}' for feed in feeds)}]", "executor.run(startup)"]
    if wanting:  # a graph alone cannot tell the sizes of its outputs
        lines.append("total = loss(outputs, [y.shape for y in executor.run(main, feeds[0], outputs)])")
        lines.append(f"sources = [{', '.join(sources)}]")
        lines.append("slopes = [None] * len(sources) if total is None else paddle.static.gradients(total, sources)")
        lines.append("slopes = [paddle.zeros_like(x) if g is None else g for x, g in zip(sources, slopes)]")
    results: dict[str, str] = {}
    for number, call in enumerate(program.calls):
        lines.append(f"fetched{number} = executor.run(main, feeds[{number}], outputs{' + slopes' * bool(wanting)})")
        names = [f"output {i} of call {number}" for i in range(len(program.outputs))]
        names += [f"gradient of {name}" + f" in call {number}" * (name in call.inputs) for name in wanting]
        results |= {name: f"fetched{number}[{i}]" for i, name in enumerate(names)}
    yield from _indented(lines)
    yield "paddle.disable_static()"
    for i in range(len(program.outputs)):
        results[f"{DECLARED}output {i} of call {last}"] = f"declared(outputs[{i}], fetched{last}[{i}])"
    yield from _returned(results)


def _returned(results: dict[str, str]) -> Iterator[str]:
    yield from ("return {", *(f"    {name!r}: {expression}," for name, expression in results.items()), "}")


def _specs(program: Program) -> str:
    specs = (
        f"paddle.static.InputSpec({_spec_shape(program, name)}, {array.dtype.name!r}, {name!r}, "
        f"{not program.wants_gradient(name, array)})"
        for name, array in program.calls[0].inputs.items()
    )
    return f"[{', '.join(specs)}]"


def _spec_shape(program: Program, name: str) -> list[int | None]:
    sizes = program.calls[0].inputs[name].shape
    return [None if axis in program.open_axes(name) else size for axis, size in enumerate(sizes)]


def _arguments(array: np.ndarray, grad: bool) -> str:
    return f"{literal(array)}, {array.dtype.name!r}" + ", grad=True" * grad


def _fed(array: np.ndarray) -> str:
    if array.dtype.name == "bfloat16":  # as Paddle holds it in NumPy
        return f"np.array({array.view(np.uint16).tolist()}, 'uint16')"
    return f"np.array({literal(array)}, {array.dtype.name!r})"


def literal(array: np.ndarray) -> str:
    """Nested lists of its values. Those of float32 have the fewest digits that tell them apart."""
    values = array.astype(str) if array.dtype == np.float32 else array
    return repr((values.astype(float) if is_float(array) else array).tolist())


def _indented(lines: Iterator[str] | Sequence[str], depth: int = 1) -> list[str]:
    return [textwrap.indent(line, "    " * depth) for line in lines]
