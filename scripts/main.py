"""The entry point. It imports nothing heavy, so that help is instant."""

from __future__ import annotations

import gc
import os
import sys
from contextlib import nullcontext
from importlib import import_module

from beamzero.errors import InputError
from beamzero.scripts.cli.usage import COMMANDS, format_help, format_overview
from beamzero.startup import pause_garbage_collection, report_compilation


def main(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv[1:]`, and return the exit status."""
    command, *options = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "help"):
        print(format_help(options[0]) if options and options[0] in COMMANDS else format_overview())
        return 0
    if command == "--version":
        print(import_module("importlib.metadata").version("beamzero"))
        return 0
    if command in COMMANDS and {"-h", "--help"} & set(options):
        print(format_help(command))
        return 0
    # beamzero.threads reads the user's OMP_NUM_THREADS. torch and BLAS busy-wait when idle, so they get one thread.
    import_module("beamzero.threads")
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        if command not in COMMANDS:
            raise InputError(f"unknown command {command!r}; choose from {', '.join(COMMANDS)}")
        return _run_command(command, options, is_entry_point=arguments is None)
    except (InputError, OSError) as error:
        print(f"beamzero: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("beamzero: interrupted", file=sys.stderr)
        return 130


def _run_command(command: str, options: list[str], is_entry_point: bool) -> int:
    """Import the module of `command` and run it with `options`. `is_entry_point` is false for calls from Python."""
    with pause_garbage_collection():
        module = import_module(f"beamzero.scripts.{command.replace('-', '_')}")
        if is_entry_point:
            gc.freeze()  # otherwise every full collection, including the one at exit, rescans the libraries
    with report_compilation() if is_entry_point else nullcontext():
        return int(module.run(options) or 0)


if __name__ == "__main__":
    sys.exit(main())
