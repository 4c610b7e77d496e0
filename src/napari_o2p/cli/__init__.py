"""The ``o2p`` command. Heavy modules are imported on demand, so that ``--help`` is quick."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from napari_o2p.cli.arguments import build_parser


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # its encoding may lack a name's characters
            stream.reconfigure(errors="backslashreplace")
    options = build_parser().parse_args(arguments)
    if getattr(options, "device", None):
        os.environ["O2P_DEVICE"] = options.device
    try:
        module = import_module(f"{__name__}.{options.module}")
        return getattr(module, f"run_{options.command}")(options) or 0
    except (ValueError, OSError, ImportError) as error:
        print(f"o2p: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def launch() -> int:
    """Run `main` as the entry point of a process."""
    # Importing and compiling make millions of objects. The collector would scan them often, and
    # once more at exit.
    gc.set_threshold(100_000)
    exit_code = main()
    gc.freeze()
    return exit_code
