"""Before 4.57, the third argument of the language-modeling collator was the probability. It still can be."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def is_flag(value: object) -> bool:
    return isinstance(value, (bool, np.bool_))


def refuse_more_positionals(probability: object) -> TypeError:
    return TypeError(
        f"The third argument, {probability!r}, is taken for mlm_probability as it was before transformers 4.57. The "
        "order after it differs between releases, so pass it once and pass the other arguments as keywords."
    )


def accept_old_order(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) > 2 and not is_flag(args[2]):
            if len(args) > 3 or "mlm_probability" in kwargs:
                raise refuse_more_positionals(args[2])
            args, kwargs = args[:2], kwargs | {"mlm_probability": args[2]}
        # These two stand among the attributes, as upstream's do, and programs build a collator from those.
        generator, _ = kwargs.pop("generator", None), kwargs.pop("_generator_pid", None)
        init(self, *args, **kwargs)
        if generator is not None:
            self.generator = generator

    return __init__
