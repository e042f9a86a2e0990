"""Running a user's torch model on arrays, and leaving no trace on it."""

import contextlib
import inspect
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..backends import Array, preserving_generators
from .facts import class_name, text_config, without_engine
from .twin import LARGEST_COPIED_BUFFER, is_fsdp2, is_quantized, quiet_twin

# How far rounding alone moves a model's outputs, as a share of their size.
_ROUNDING = {torch.bfloat16: 0.05, torch.float16: 0.01}
FLOAT32_ROUNDING = 1e-4
_SHORT_WINDOWS = ("sliding_window", "sliding_window_size", "window_size", "local_attention")


class ModelRunner:
    """Runs a model without its parallel and compiling wrappers. Call it only on a twin, or inside `borrowed`."""

    def __init__(self, model: nn.Module) -> None:
        # Compiling for the trial's shapes would be slow, and the other ranks do not wait for the trial.
        self.model: Any = without_engine(model)
        model = self.model
        self.name = class_name(getattr(model, "get_base_model", lambda: model)())
        self.config: object = getattr(model, "config", None)
        self.embeddings = _input_embeddings(model)
        self.vocabulary_size: int | None = getattr(self.embeddings, "num_embeddings", None)

        modules = (module for name, module in model.named_modules() if "pos" in name.rpartition(".")[2])
        table = next((module for module in modules if isinstance(module, torch.nn.Embedding)), None)
        self.has_position_table = table is not None
        padding = getattr(table, "padding_idx", None) if type(table) is torch.nn.Embedding else None
        # RoBERTa keeps the first two rows of its table of positions for padding.
        self.reserved_positions: int = 0 if padding is None else padding + 1

        weights = (*self.embeddings.parameters(), *model.parameters())
        weight = next((weight for weight in weights if weight.is_floating_point()), torch.zeros(()))
        self.dtype = str(weight.dtype).removeprefix("torch.")
        # An offloaded model moves its inputs itself.
        self.device = torch.device("cpu") if weight.is_meta else weight.device
        self._has_first_fsdp = any(hasattr(weight, "_fsdp_flattened") for weight in weights)
        has_shards = any(map(is_fsdp2, model.modules())) or any(hasattr(weight, "ds_id") for weight in weights)
        self.is_sharded = has_shards or self._has_first_fsdp
        self._configs = [self.config, text_config(self.config)]
        self._watch, self._is_first_call = RoundingWatch(), True

    @contextlib.contextmanager
    def on_twin(self) -> Iterator["ModelRunner"]:
        """A runner for a twin in evaluation mode, which has the user's hooks. The model itself is not touched."""
        with quiet_twin(self.model, is_bare=False) as twin, warnings.catch_warnings(action="ignore"):
            _evaluate(twin.module)
            runner = ModelRunner(twin.module)
            runner._configs, runner.is_sharded = twin.configs, self._has_first_fsdp
            yield runner

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """For a trainer's loss, which calls the model itself. Afterwards the model is as it was."""
        # A forward pass may leave caches, hooks and new buffers on a module, so all attributes are put back.
        attributes = [vars(owner) for owner in self._modules_and_configs()]
        tables = [value for held in attributes for value in held.values() if type(value) in (dict, OrderedDict)]
        saved = [(table, table.copy()) for table in (*attributes, *tables)]
        small = (buffer for buffer in self.model.buffers() if buffer.numel() <= LARGEST_COPIED_BUFFER)
        buffers = [(buffer, buffer.clone()) for buffer in small if not buffer.is_meta]
        try:
            with warnings.catch_warnings(action="ignore"), preserving_generators(), _without_compiling():
                _evaluate(self.model)
                yield
        finally:
            for table, before in saved:
                table.clear()
                table.update(before)
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.data.copy_(before)

    def _modules_and_configs(self) -> list[object]:
        owners = (*self.model.modules(), *self._configs)
        return list({id(owner): owner for owner in owners if hasattr(owner, "__dict__")}.values())

    def replace_zero_weights(self) -> None:
        """On a twin, trained weights that are all zero get noise. A layer behind zeros hides its leak."""
        for module in self.model.modules():
            for name, weight in module.named_parameters(recurse=False):
                is_plain = type(weight) is torch.nn.Parameter and weight.requires_grad and not weight.is_meta
                if is_plain and not weight.flatten()[:64].any() and not weight.any():
                    noise = (torch.arange(weight.numel(), device=weight.device).square() % 8191 + 1).sin() * 0.02
                    module._parameters[name] = torch.nn.Parameter(noise.view(weight.shape).to(weight.dtype))

    def shorten_windows(self, size: int) -> int | None:
        """On a twin, cut each sliding window to this size, so that short examples show what it does.

        Return the shortest window that was cut, or `None` if none was.
        """
        cut = []
        for owner in self._modules_and_configs():
            for name in _SHORT_WINDOWS:
                if type(window := vars(owner).get(name)) is int and window > size:
                    vars(owner)[name] = size
                    cut.append(window)
        return min(cut, default=None)

    def autocast(self, dtype: str | None) -> contextlib.AbstractContextManager[object]:
        """The autocast that a trainer will use, which it adds to the model only when training begins."""
        return contextlib.nullcontext() if dtype is None else torch.autocast(self.device.type, getattr(torch, dtype))

    def takes(self, keyword: str, by_name: bool = False) -> bool:
        parameters = inspect.signature(self.model.forward).parameters
        takes_any = not by_name and any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        return keyword in parameters or takes_any

    def outputs(self, inputs: Mapping[str, object]) -> Array:
        """The logits, or else the model's first output. The first call also measures `rounding`."""
        with torch.no_grad(), self._watch if self._is_first_call else contextlib.nullcontext():
            output = _first_output(self._call(inputs))
        self._is_first_call = False
        array: Array = output.float().numpy(force=True)
        return array

    @property
    def rounding(self) -> float:
        """How far rounding may move the outputs, as a share of their size."""
        return self._watch.rounding

    @property
    def has_low_precision(self) -> bool:
        return self.rounding > FLOAT32_ROUNDING

    def placement(self) -> list[tuple[object, object]]:
        """It changes when the model is moved, loaded or cast."""
        return [(weight.device, weight.dtype) for weight in self.embeddings.parameters()]

    def loss(self, inputs: Mapping[str, object]) -> float:
        with torch.no_grad():
            return float(self._call(inputs)["loss"])

    def gradient_reaches(self, inputs: Mapping[str, object], watched: Array, sources: Array) -> bool:
        """Whether the outputs in the `watched` cells have a gradient in the `sources`. True if that cannot be found."""
        if self.is_sharded:  # A backward pass would reduce gradients between the ranks.
            return False
        calls: list[tuple[Sequence[Tensor], Tensor]] = []

        def watch(module: object, arguments: Sequence[Tensor], output: Tensor) -> Tensor:
            calls.append((arguments, output.detach().requires_grad_()))
            return calls[-1][1].clone()

        try:
            with self.embeddings.register_forward_hook(watch), torch.inference_mode(False), torch.enable_grad():
                outputs = _first_output(self._call(inputs))[self._moved(watched)]
                embedded = [output for _, output in calls]
                gradients = torch.autograd.grad(outputs.float().square().sum(), embedded, materialize_grads=True)
            reached = [(gradient != 0).any(-1).numpy(force=True) for gradient in gradients]
            if reached[0].shape == sources.shape:
                return bool(reached[0][sources].any() or not reached[0][watched].any())
            # `unpad` has moved the tokens to other cells, so only their ids tell them apart.
            ids = self._moved(inputs["input_ids"]).numpy(force=True)
            moved_ids = (arguments[0].numpy(force=True) for arguments, _ in calls)
            reached_ids = np.concatenate([part[cells] for part, cells in zip(moved_ids, reached, strict=True)])
            return not reached_ids.size or not np.isin(reached_ids, ids[~sources]).all()
        except Exception:  # A model without a backward pass may raise anything.
            return True

    def _call(self, inputs: Mapping[str, object]) -> Any:
        if self.is_sharded:
            raise RuntimeError("its weights are sharded between the ranks")
        return self.model(**self._moved(inputs))

    def _moved(self, value: object) -> Any:
        if isinstance(value, Mapping):
            return {name: self._moved(item) for name, item in value.items()}
        return torch.as_tensor(value, device=self.device) if isinstance(value, (np.ndarray, torch.Tensor)) else value


class RoundingWatch(torch.overrides.TorchFunctionMode):
    """Notes the coarsest dtype of any result. The weights do not tell it under autocast or quantization."""

    def __init__(self) -> None:
        super().__init__()
        self.rounding = FLOAT32_ROUNDING

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            # TF32 has the precision of float16.
            is_tf32 = result.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
            self.rounding = max(self.rounding, _ROUNDING.get(result.dtype, 0), _ROUNDING[torch.float16] * is_tf32)
        return result


def _evaluate(model: nn.Module) -> None:
    for module in model.eval().modules():
        module.training = is_quantized(module)


def _without_compiling() -> contextlib.AbstractContextManager[object]:
    # Without dynamo nothing is compiled, and importing it takes a second.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _first_output(output: Any) -> Tensor:
    return output if torch.is_tensor(output) else output.logits if hasattr(output, "logits") else output[0]


def _input_embeddings(model: Any) -> Any:
    with contextlib.suppress(AttributeError, NotImplementedError):
        if isinstance(embeddings := model.get_input_embeddings(), torch.nn.Module):
            return embeddings
    return next((module for module in model.modules() if isinstance(module, torch.nn.Embedding)), torch.nn.Identity())
