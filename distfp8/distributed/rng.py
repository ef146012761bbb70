"""Named streams of random numbers, as Megatron-style trainers keep them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from distfp8.quantization.slots import capturing


class CudaRNGStatesTracker:
    """States for the default generator of `device`: the current GPU if there is one, and otherwise the CPU."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        self._device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
        self.reset()

    def reset(self) -> None:
        self._states: dict[str, Tensor] = {}
        self._seeds: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        """A snapshot, which later forks leave alone."""
        return dict(self._states)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        for name, state in states.items():
            if not isinstance(state, Tensor) or state.dtype != torch.uint8:
                raise ValueError(f"states[{name!r}] is {state!r}, but must be a uint8 tensor from get_states().")
        self._states = {name: state.cpu() for name, state in states.items()}

    def add(self, name: str, seed: int) -> None:
        if name in self._states:
            raise RuntimeError(f"The tracker has name={name!r} already. Choose another, or call reset() first.")
        if seed in self._seeds:
            raise RuntimeError(f"The tracker has seed={seed} already, and two streams would be alike. Choose another.")
        self._states[name] = torch.Generator(self._device).manual_seed(seed).get_state()
        self._seeds.add(seed)

    @contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Inside, random numbers come from the named stream. The default one goes on afterwards where it was."""
        if name not in self._states:
            raise KeyError(f"The tracker has {list(self._states)}, but not name={name!r}. Call add(name, seed) first.")
        if capturing():
            raise RuntimeError("A CUDA graph would not repeat fork(). Draw from the default generator inside one.")
        generator = self._generator()
        outer = generator.get_state()
        generator.set_state(self._states[name])
        try:
            yield
        finally:
            self._states[name] = generator.get_state()
            generator.set_state(outer)

    def _generator(self) -> torch.Generator:
        if self._device.type != "cuda":
            return torch.default_generator
        current = torch.cuda.current_device()  # this also makes the generators
        return torch.cuda.default_generators[current if self._device.index is None else self._device.index]
