"""How the loader and the overlay warn.

It is outside the package, so that it works when the package is broken. It is outside the loader, so that the overlay
does not import the loader that imports it.
"""

import sys
import warnings


def say(message: str) -> None:
    try:
        warnings.warn(f"collatekit: {message}", stacklevel=2)
    except Warning as raised:  # under `-W error`, which must not break the import of transformers
        print(raised, file=sys.stderr)
