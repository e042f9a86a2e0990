"""How the loader and the overlay warn. Outside the package, so that it works when the package is broken."""

import sys
import warnings


def say(message: str) -> None:
    try:
        warnings.warn(f"collatekit: {message}", stacklevel=2)
    except Warning as raised:  # under `-W error`, which must not break the import of transformers
        print(raised, file=sys.stderr)
