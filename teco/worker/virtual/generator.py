import torch

from teco.worker.tracing.operators import unwatched


class PhiloxGenerator(torch.Generator):  # type: ignore[misc]
    """The default CUDA generator, where kernels take their Philox seed and offset. To torch it is a CPU generator."""

    _offset = 0

    def manual_seed(self, seed: int) -> "PhiloxGenerator":
        super().manual_seed(seed)
        self._offset = 0
        return self

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "PhiloxGenerator":
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        state = self.initial_seed().to_bytes(8, "little") + self._offset.to_bytes(8, "little")
        with unwatched():
            return torch.tensor(list(state), dtype=torch.uint8)

    def set_state(self, state: torch.Tensor) -> "PhiloxGenerator":
        with unwatched():
            given = bytes(state.tolist())
        return self.manual_seed(int.from_bytes(given[:8], "little")).set_offset(int.from_bytes(given[8:], "little"))


def install_generator() -> None:
    generator = PhiloxGenerator()
    torch.cuda.default_generators = (generator,)
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = generator.manual_seed
