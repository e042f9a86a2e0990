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

from ..backends import Array, Tensor, preserving_generators
from .facts import text_config

# Larger buffers are tables and quantized weights. No forward pass writes to them, and a copy would cost too much.
_LARGEST_COPIED_BUFFER = 2**20
# How far rounding alone moves a model's outputs, as a share of their size.
_ROUNDING = {torch.bfloat16: 0.05, torch.float16: 0.01}
FLOAT32_ROUNDING = 1e-4
_SHORT_WINDOWS = ("sliding_window", "sliding_window_size", "window_size", "local_attention")


class ModelRunner:
    """Runs a model without its parallel and compiling wrappers. Call it only inside `borrowed`."""

    def __init__(self, model: Any) -> None:
        # Compiling for the trial's shapes would be slow, and the other ranks do not wait for the trial.
        wrappers = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
        while isinstance(model, wrappers) or "_orig_mod" in model._modules:
            model = model.module if isinstance(model, wrappers) else model._orig_mod
        self.model = model
        self.name: str = type(getattr(model, "get_base_model", lambda: model)()).__name__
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
        self._fsdp2_modules = [module for module in model.modules() if hasattr(module, "reshard")]
        self.is_sharded = bool(self._fsdp2_modules) or self._is_sharded_otherwise()
        self._watch, self._is_first_call = RoundingWatch(), True

    def _is_sharded_otherwise(self) -> bool:
        """Whether DeepSpeed or the first FSDP holds the weights. Both record the order of calls, which is a trace."""
        return any(hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened") for weight in self.model.parameters())

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Inside this, the model runs without dropout and without compiling. Afterwards it is as it was."""
        self._reshard()
        # A forward pass may leave caches, hooks and new buffers on a module, so all attributes are put back.
        attributes = [vars(owner) for owner in self._modules_and_configs()]
        tables = [value for held in attributes for value in held.values() if type(value) in (dict, OrderedDict)]
        saved = [(table, table.copy()) for table in (*attributes, *tables)]
        small = (buffer for buffer in self.model.buffers() if buffer.numel() <= _LARGEST_COPIED_BUFFER)
        buffers = [(buffer, buffer.clone()) for buffer in small if not buffer.is_meta]
        try:
            with warnings.catch_warnings(action="ignore"), preserving_generators(), _without_compiling():
                self.model.eval()
                for module in self.model.modules():
                    # In evaluation mode, bitsandbytes repacks its weights into a form that passes no gradient on.
                    module.training = any(not weight.is_floating_point() for weight in module.parameters(False))
                    module.training |= hasattr(module, "quant_state")
                yield
        finally:
            self._reshard()
            for table, before in saved:
                table.clear()
                table.update(before)
            for buffer, before in buffers:
                if not torch.equal(buffer, before):
                    buffer.data.copy_(before)

    def _modules_and_configs(self) -> list[object]:
        owners = (*self.model.modules(), self.config, text_config(self.config))
        return list({id(owner): owner for owner in owners if hasattr(owner, "__dict__")}.values())

    def _reshard(self) -> None:
        for module in self._fsdp2_modules:
            module.reshard()

    def replace_zero_weights(self) -> None:
        """Until `borrowed` ends, trained weights that are all zero hold noise. A layer behind zeros hides its leak."""
        for module in () if self.is_sharded else self.model.modules():
            for name, weight in module.named_parameters(recurse=False):
                is_plain = type(weight) is torch.nn.Parameter and weight.requires_grad and not weight.is_meta
                if is_plain and not weight.flatten()[:64].any() and not weight.any():
                    noise = (torch.arange(weight.numel(), device=weight.device).square() % 8191 + 1).sin() * 0.02
                    module._parameters[name] = torch.nn.Parameter(noise.view(weight.shape).to(weight.dtype))

    def shorten_windows(self, size: int) -> int | None:
        """Until `borrowed` ends, no sliding window is longer than this, so that short examples show what it does.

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
        if self.is_sharded and not self._fsdp2_modules:
            raise RuntimeError("its weights are sharded between the ranks")
        try:
            return self.model(**self._moved(inputs))
        except Exception:
            for root in self._fsdp2_modules[:1]:  # FSDP2 would go on waiting for the end of this call.
                root.reset_iter_state()
            raise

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
