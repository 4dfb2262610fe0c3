"""Runs a reproducer in a forked worker, which spares each one the import of Paddle."""

import contextlib
import io


def status(text):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(compile(text, "reproducer", "exec"), {"__name__": "__main__"})
    except SystemExit as ending:
        return ending.code
    return 0
