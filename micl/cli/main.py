"""The `micl` entry point. Imports are deferred, so that `--help` and `--version` are immediate."""

import atexit
import gc
import sys
from collections.abc import Sequence

import micl
from micl.cli.usage import COMMANDS, format_overview
from micl.commands import dispatch
from micl.errors import InputError, make_unknown_name_error

HELP_FLAGS = ("-h", "--help")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, which defaults to the process's arguments. Returns the exit status."""
    try:
        _run(*(sys.argv[1:] if argv is None else argv) or ["--help"])
    except InputError as error:
        print(f"micl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("micl: Interrupted. Run the same command to resume.", file=sys.stderr)
        return 130
    return 0


def _run(command: str, *argv: str) -> None:
    if "--version" in (command, *argv):
        print(f"micl {micl.__version__}")
        return
    if command in HELP_FLAGS:
        print(format_overview())
        return
    if command not in COMMANDS:
        raise make_unknown_name_error("command", command, COMMANDS)
    from micl.cli.help import format_command_help
    from micl.config.arguments import parse_arguments

    arguments = parse_arguments([argument for argument in argv if argument not in HELP_FLAGS], {})
    if set(HELP_FLAGS) & set(argv):
        print(format_command_help(command, arguments))
        return
    atexit.register(gc.freeze)  # The final collection takes half a second to traverse torch's objects.
    if arguments.multirun and not arguments.cfg:
        from micl.cli.sweep import run_sweep

        with dispatch.translate_os_errors():
            run_sweep(command, arguments)
    else:
        dispatch.run_command(command, argv, {})
