"""Finding the mixers of a body, by trying its modules on a row. The whole body is tried with them afterwards."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..layout.forms import FULL, SLIDING
from ..models.twin import is_fsdp2, is_shard
from .inventory import is_spread
from .mixers import Arguments, MaskWithMixers, Mixer, arguments_of, call, masks_among, run_module, token_axis

# The keywords that kernels for variable lengths take. A module may lack `**kwargs`, so both sets are tried.
_EDGES = (("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"), ("seq_idx",))
# A narrower layer, such as LoRA's, costs less than copying its tokens.
_NARROWEST_LINEAR = 32

Forward = Callable[..., object]


class MixerSearch:
    """Works on a twin. Of the modules that get the block mask, it finds the smallest that have to get whole examples.

    Args:
        body: The twin's body.
        plain_call: Runs the body on a padded batch, which shows what inputs each module is used to.
        shape: The rows and columns of that batch.
    """

    def __init__(self, body: nn.Module, plain_call: Callable[[], object], shape: tuple[int, ...]) -> None:
        self._body, self._mixers = body, dict[nn.Module, Mixer]()
        self._squares: dict[nn.Module, dict[int | str, torch.dtype]] = {}
        self._shape, self._takes_cells = shape, dict[nn.Module, bool]()
        self._step: Callable[[nn.Module, Forward, Arguments], object] | None = None
        for module in body.modules():
            if module is not body:
                vars(module)["forward"] = functools.partial(self._forward, module, module.forward)
        self._run(plain_call, self._note_inputs)

    def find(self, call_on_row: Callable[[], object]) -> dict[nn.Module, Mixer]:
        """`call_on_row` runs the body on one row of several examples that share nothing."""
        self._mixers = {}
        self._run(call_on_row, self._try)
        inner = {inside for mixer in self._mixers for inside in mixer.modules() if inside is not mixer}
        weights = _weights(module for module in self._body.modules() if not isinstance(module, nn.Embedding))
        return {
            module: mixer._replace(
                linears=tuple(filter(self._takes_cells.get, module.modules())),
                share=_weights(module.modules()) / weights,
            )
            for module, mixer in self._mixers.items()
            if module not in inner
        }

    def _run(self, call_body: Callable[[], object], step: Callable[[nn.Module, Forward, Arguments], object]) -> None:
        """The `step` takes the call of each module."""
        self._step = step
        try:
            call_body()
        finally:
            self._step = None

    def _forward(self, module: nn.Module, forward: Forward, /, *args: object, **kwargs: object) -> object:
        if self._step is None:
            return run_module(module, forward, *args, **kwargs)
        return self._step(module, forward, arguments_of(args, kwargs))

    def _note_inputs(self, module: nn.Module, forward: Forward, arguments: Arguments) -> object:
        squares = {key: one.dtype for key, one in arguments.items() if isinstance(one, Tensor) and one.ndim == 4}
        self._squares[module] = squares
        if isinstance(module, nn.Linear) and min(module.in_features, module.out_features) >= _NARROWEST_LINEAR:
            takes_cells = 0 in arguments and arguments[0].shape[:-1] == self._shape
            self._takes_cells[module] = takes_cells and self._takes_cells.get(module, True)
        return call(forward, arguments)

    def _try(self, module: nn.Module, forward: Forward, arguments: Arguments) -> object:
        """The modules inside this one are tried during its call, so what still leaks then is its own doing."""
        if not (masks := masks_among(arguments)):
            return call(forward, arguments)
        given = ((arguments.get(key), dtype) for key, dtype in self._squares.get(module, {}).items())
        squares = {mask.kind: dtype for mask, dtype in given if isinstance(mask, MaskWithMixers)}
        if not squares.keys() <= {None, FULL, SLIDING}:
            raise TypeError("Short rows do not show which tokens this kind of layer sees.")
        if (output := _if_kept_apart(functools.partial(call, forward), arguments)) is not None:
            return output
        in_one_row = [] if squares else [Mixer(squares, edges) for edges in _EDGES]
        for mixer in *in_one_row, Mixer(squares):
            run = functools.partial(masks[0].mixers.run, mixer, forward)
            if (output := _if_kept_apart(run, arguments)) is not None:
                self._mixers[module] = mixer
                return output
        raise TypeError("This module does not run on whole examples. The one around it may.")


def _if_kept_apart(run: Callable[[Arguments], Any], arguments: Arguments) -> object:
    """The output, unless the call raises or the row's second example has a gradient in another.

    A gradient is exactly zero in any precision, while outputs also move when an expert gets other tokens.
    """
    layout = masks_among(arguments)[0].attention.layout
    own = torch.arange(layout.examples.starts[1], layout.examples.ends[1])
    states = {
        key: value.clone().requires_grad_() if not value.requires_grad else value
        for key, value in arguments.items()
        if token_axis(value, layout.width) == 1 and value.is_floating_point()
    }
    with contextlib.suppress(Exception), torch.enable_grad():  # A module may raise anything.
        output = run(arguments | {key: value.clone() for key, value in states.items()})
        hidden = output if isinstance(output, Tensor) else output[0]
        watched = hidden[0, own].float()
        # A sum would not do, since it is constant after some norms.
        weights = torch.arange(watched.numel(), device=watched.device).sin().view(watched.shape)
        gradients = torch.autograd.grad(watched, list(states.values()), weights, retain_graph=True, allow_unused=True)
        if not any(one.index_fill(1, own.to(one.device), 0).any() for one in gradients if one is not None):
            return output
    return None


def _weights(modules: Iterable[nn.Module]) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters(recurse=False))


def talks_to_other_ranks(mixer: nn.Module) -> bool:
    """Whether each further call of this module would need one more exchange between the ranks."""
    has_units = any(is_fsdp2(inside) for inside in mixer.modules() if inside is not mixer)
    is_split = any(hasattr(one, "ds_id") or (is_spread(one) and not is_shard(one, True)) for one in mixer.parameters())
    return has_units or is_split or any(hasattr(inside, "gradient_checkpointing") for inside in mixer.modules())
