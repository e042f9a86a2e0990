"""Traffic between the CPU and an accelerator. Each read makes the CPU wait, and so does a copy from ordinary memory."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..backends import Array


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def read_together(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """Tensors of integers as arrays, with one wait for the device."""
    if not tensors:
        return {}
    device = next(iter(tensors.values())).device
    parts = [tensor.detach().as_subclass(Tensor).to(device, torch.int64).flatten() for tensor in tensors.values()]
    arrays = np.split(torch.cat(parts).numpy(force=True), np.cumsum([part.numel() for part in parts])[:-1])
    return {name: array.reshape(tensor.shape) for (name, tensor), array in zip(tensors.items(), arrays, strict=True)}


class Indices:
    """Integers on their way to a device. `Upload.add` makes them."""

    def __init__(self, upload: "Upload", number: int) -> None:
        self._upload, self._number = upload, number

    def on(self, device: torch.device) -> Tensor:
        return self._upload.tensors(device)[self._number]


class Upload:
    """Collects the indices of a call. When one is first needed on a device, all go there in one copy."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._sent: dict[torch.device, list[Tensor]] = {}

    def add(self, array: Array) -> Indices:
        self._arrays.append(array)
        return Indices(self, len(self._arrays) - 1)

    def tensors(self, device: torch.device) -> list[Tensor]:
        sent = self._sent.setdefault(device, [])
        if arrays := self._arrays[len(sent) :]:
            joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays], dtype=np.int64))
            is_cuda = device.type == "cuda"
            joined = (joined.pin_memory() if is_cuda else joined).to(device, non_blocking=is_cuda)
            parts = joined.split([array.size for array in arrays])
            sent += [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
        return sent
