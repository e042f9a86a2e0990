"""A stand-in for the body of a twin. Its hidden states are noise, so a head can be tried without running any layer."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array
from ..models.facts import text_config
from ..rows.conventions import IGNORED_LABEL
from .model_call import LABELS, ModelCall, Output
from .outputs import Shape, map_cells
from .patch import Patch


class StandInBody:
    """Calls give the same states until `restart`.

    Args:
        twin: The twin of the body, whose `forward` this replaces.
        patch: The patch of the real body.
        sample: An output of the real body, which shows what it returns.
        shape: The rows and the width of that output.
    """

    def __init__(self, twin: nn.Module, patch: Patch, sample: Output, shape: Shape) -> None:
        self.module, self._patch, self._sample, self._shape = twin, patch, sample, shape
        vars(twin)["forward"] = self._forward
        self.restart()

    def restart(
        self, padding_seed: int = 1, last_seed: int = 0, then: Callable[[Output], Output] | None = None
    ) -> None:
        """The first seed draws all states at padding, and the second the last hidden states of the tokens.

        Each output goes through `then`.
        """
        self._padding_seed, self._last_seed, self._then = padding_seed, last_seed, then
        self.paddings: list[Array] = []  # for each call since then, which cells were padding

    def _forward(self, *args: object, **kwargs: object) -> Output:
        call = ModelCall(self.module, self._patch.by_name(args, kwargs))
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

        output = map_cells(self.module, [self._sample], [self._shape], call.shape, noise)
        self.paddings.append(padding.reshape(call.shape))
        output = output if self._then is None else self._then(output)
        return output if call.arguments.get("return_dict", True) else output.to_tuple()


def small_batch(like: ModelCall) -> Mapping[str, object]:
    """A few short rows for the head of a language model, with the switches and the kinds of labels of a real call."""
    columns = np.arange(7)
    present = columns < np.array([[7], [3], [5]])
    ids = (5 + np.arange(present.size).reshape(present.shape)) % text_config(like.config).vocab_size
    labels = np.where(present & (columns % 4 != 0), ids, IGNORED_LABEL)
    arrays = {"input_ids": ids, "attention_mask": present.astype(np.int64)}
    arrays |= {name: np.roll(labels, -(name == "shift_labels"), 1) for name in LABELS if name in like.arguments}
    tensors = {name: torch.as_tensor(array, device=like.device) for name, array in arrays.items()}
    small = {"num_items_in_batch": 20, "logits_to_keep": 0}
    return like.options | {name: small.get(name, value) for name, value in like.for_the_head.items()} | tensors
