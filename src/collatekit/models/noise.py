"""The settings that make a model draw random numbers in training: dropout, a router's jitter, and LayerDrop."""

import re
from collections.abc import Iterable

from torch import nn

_NAMES = re.compile("drop|jitter")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def noise_rates(owner: object) -> list[str]:
    """The names of the rates among the attributes of a module or a config. A rate may be zero."""
    if isinstance(owner, _DROPOUTS):
        return ["p"]
    return [name for name, value in vars(owner).items() if type(value) is float and _NAMES.search(name)]


def switch_off_noise(owners: Iterable[object]) -> None:
    """The owners are the modules and the configs of a twin."""
    for owner in owners:
        vars(owner).update(dict.fromkeys(noise_rates(owner), 0.0))
