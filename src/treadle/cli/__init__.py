"""The `treadle` command. Results go to standard output; progress and errors to standard error."""

import importlib
import os
import sys
from collections.abc import Sequence

from treadle.cli.parser import parse_arguments
from treadle.errors import RunFailed, TreadleError


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        verb, options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        # Imported only now, so that help and mistakes in flags do not wait for PyTorch.
        module = importlib.import_module(
            "treadle.cli.generate" if verb in ("generate", "infill") else "treadle.cli.verbs"
        )
        getattr(module, f"run_{verb}")(**options)
        sys.stdout.flush()
    except (TreadleError, RunFailed) as error:
        print(f"treadle: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, TreadleError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has what it wants, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:  # a path that may not be read or cannot exist
        print(f"treadle: {error.strerror or error}: {error.filename!s:.200}", file=sys.stderr)
        sys.exit(2)
