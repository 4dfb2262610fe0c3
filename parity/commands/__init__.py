"""The subcommands of `parity`: a module each, with a docstring, `configure(parser)` and `run(args)`."""

BY_READER = {
    "For everyone": ("run", "devices"),
    "To check kernels": ("capture", "record", "judge", "mutate"),
    "To gate a device": ("arithmetic", "coverage", "known", "diff", "merge", "report"),
    "To port a model": ("check", "watch", "infer", "curves", "bench"),
    "To test the suite itself": ("selftest", "pytorch"),
}
