"""`python -m utils.sweep [MODEL_TYPE ...]` tries every architecture of the transformers that it runs on.

It fails if any result is silently wrong. `make sweep` runs it on several releases.
"""

import collections
import importlib
import sys
import warnings

from . import packing
from .tiny import architectures, tiny_model


def main(names: list[str]) -> None:
    transformers = importlib.import_module("transformers")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    outcomes: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
    for kind, name in architectures():
        if names and name not in names:
            continue
        try:
            model = tiny_model(kind, name, window=packing.WINDOW)
        except Exception as error:
            outcome, detail = "not built", f"{type(error).__name__}: {error!s:.100}"
        else:
            outcome, detail = packing.judge(kind, model)
        outcomes[outcome].append((name, detail))
        print(f"{outcome:<10}{kind:<8}{name:<32}{' '.join(detail.split())}", flush=True)
    print(f"transformers {transformers.__version__}:", {outcome: len(found) for outcome, found in outcomes.items()})
    print("Forms:", dict(collections.Counter(form for _, form in outcomes["exact"])))
    print("Refused:", ", ".join(sorted({name for name, _ in outcomes["refused"]})))
    if outcomes["wrong"]:
        raise SystemExit(f"These are silently wrong: {outcomes['wrong']}")


if __name__ == "__main__":
    main(sys.argv[1:])
