"""The `adapt` command. Slow imports are deferred until a command runs, to keep `--help` fast."""

import gc
import sys
from collections.abc import Sequence

from adapt.cli.console import run_with_error_handling
from adapt.cli.parser import build_parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` specify; the default is `sys.argv[1:]`."""
    # Importing PyTorch allocates many long-lived objects; avoid repeated GC passes over them.
    gc.set_threshold(50_000)
    parser = build_parser()
    args, extra_args = parser.parse_known_args(sys.argv[1:] if arguments is None else arguments)
    # KEY VALUE pairs may appear before, between or after the options.
    if "overrides" in args and not any(arg.startswith("--") for arg in extra_args):
        args.overrides += extra_args
    elif extra_args:
        parser.error(f"unrecognized arguments: {' '.join(extra_args)}")
    run_with_error_handling(args.command, args)
