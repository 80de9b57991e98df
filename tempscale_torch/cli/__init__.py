"""The `tempscale` command. torch is imported only after the arguments are parsed."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import cache

from .error_messages import is_out_of_memory, print_diagnostic
from .parser import parse_options


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    options, failed_check = parse_options(argv), None
    # SIGTERM unwinds the stack as Ctrl-C does, which removes temporary files.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from . import commands

        print_once = cache(print_diagnostic)  # Several fits of the same data repeat a warning.
        with warnings.catch_warnings():
            warnings.showwarning = lambda error, *_, **__: print_once("warning", error.args[0])
            output, failed_check = getattr(commands, f"run_{options.command}")(options)
        print(output, flush=True)
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print_diagnostic("error", "interrupted")
        return 130
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not is_out_of_memory(error):
            raise
        print_diagnostic("error", error)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    if failed_check:
        print_diagnostic("check failed", failed_check)
    return 3 if failed_check else 0
