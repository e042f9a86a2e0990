"""A stand-in for the body of a twin. Its hidden states are noise, so a head can be tried without running any layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from ..models.facts import text_config
from ..rows.conventions import IGNORED_LABEL
from .model_call import LABELS, ModelCall
from .outputs import map_cells
from .patch import Patch


class StandInBody:
    """Calls give the same states until `restart`.

    Args:
        twin: The twin of the body, whose `forward` this replaces.
        patch: The patch of the real body.
        samples: Outputs of the real body, which show what it returns.
        shapes: The rows and the width of each of those.
    """

    def __init__(
        self, twin: nn.Module, patch: Patch, samples: Sequence[Any], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        self._twin, self._patch, self._samples, self._shapes = twin, patch, samples, shapes
        vars(twin)["forward"] = self._forward
        self.restart()

    def restart(self, padding_seed: int = 1, last_seed: int = 0) -> None:
        """The first seed draws all states at padding, and the second the last hidden states of the tokens."""
        self._padding_seed, self._last_seed = padding_seed, last_seed
        self.paddings: list[Array] = []  # for each call since then, which cells were padding
        self.last_hidden_state = torch.empty(0)

    def _forward(self, *args: object, **kwargs: object) -> Any:
        call = ModelCall(self._patch.by_name(args, kwargs))
        padding, made = ~call.present, dict[object, Tensor]()

        def noise(name: str, samples: Sequence[Tensor]) -> Tensor:
            like, seed = samples[0], self._last_seed if name == "last_hidden_state" else 0
            if (key := (like.shape[1:], like.dtype, seed)) not in made:
                generator = torch.Generator().manual_seed(2 * (seed + 10 * len(self.paddings)))
                states = torch.randn(call.size, *like.shape[1:], generator=generator, device="cpu")
                generator.manual_seed(2 * self._padding_seed + 1)
                # These are larger, so that they win a maximum that does not leave them out.
                states[padding] = 4 * torch.randn(padding.sum(), *like.shape[1:], generator=generator, device="cpu")
                made[key] = states.to(like.device, like.dtype)
            return made[key].clone()

        output = map_cells(self._twin, self._samples, self._shapes, call.shape, noise)
        self.paddings.append(padding.reshape(call.shape))
        self.last_hidden_state = output.last_hidden_state
        return output if call.arguments.get("return_dict", True) else output.to_tuple()


def small_batch(config: object, like: ModelCall) -> Mapping[str, Any]:
    """A few short rows for the head of a language model, with the switches and the kinds of labels of a real call."""
    columns = np.arange(7)
    present = columns < np.array([[7], [3], [5]])
    ids = (5 + np.arange(present.size).reshape(present.shape)) % text_config(config).vocab_size
    labels = np.where(present & (columns % 4 != 0), ids, IGNORED_LABEL)
    arrays = {"input_ids": ids, "attention_mask": present.astype(np.int64)}
    arrays |= {name: np.roll(labels, -(name == "shift_labels"), 1) for name in LABELS if name in like.arguments}
    tensors = {name: torch.as_tensor(array, device=like.device) for name, array in arrays.items()}
    small = {"num_items_in_batch": 20, "logits_to_keep": 0}
    return like.options | {name: small.get(name, value) for name, value in like.for_the_head.items()} | tensors
