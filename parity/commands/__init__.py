"""The subcommands of `parity`: a module each, with a docstring, `configure(parser)` and `run(args)`."""
