from parity.cases.ops import catalogue
from parity.diagnose.source import standalone


def test_every_run_function_can_be_copied_into_a_reproducer():
    for run in sorted({op.run for op in catalogue().values() if isinstance(op.run, str)}):
        module, _, function = run.partition(":")
        source = "\n".join(standalone(module, function))
        assert function in compile(source, run, "exec").co_names
        assert "from parity" not in source and "import parity" not in source, run
