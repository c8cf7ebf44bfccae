"""A plan, and what is estimated of it."""

import dataclasses
from typing import Any

from meshtrain.language.shapes import Pairs, Shape
from meshtrain.lowering.sharding.layout import Layout, LayoutRules


@dataclasses.dataclass(frozen=True)
class Choices:
    """The five settings that a plan consists of. For a search, None leaves one free."""

    mesh_shape: Pairs | None = None
    layout: Pairs | None = None
    storage_layout: Pairs | None = None
    remat: str | None = None
    microbatches: int | None = None


@dataclasses.dataclass(eq=False)
class Plan:
    """Bytes are for one device. Until it is compiled, `fits` is an estimate too."""

    mesh_shape: str
    layout: str
    storage_layout: str
    remat: str
    microbatches: int
    estimated_step_seconds: float
    estimated_peak_bytes: int
    fits: bool
    limiting_factor: str
    seconds: dict[str, float]  # Compute and each collective. They overlap, so they add up to more.
    collective_bytes: dict[str, int]
    peak_bytes_by_kind: dict[str, int]
    largest_tensors: list[tuple[str, int]]  # At the peak.
    memory_over_step: dict[str, list[int]] = dataclasses.field(repr=False)
    compiled_peak_bytes: int | None = None
    is_own: bool = False  # The one that the configuration gives with nothing solved.

    @property
    def choices(self) -> Choices:
        return Choices(
            self.mesh_shape, self.layout, self.storage_layout, self.remat, self.microbatches
        )

    @property
    def rules(self) -> Layout:
        return Layout(Shape(self.mesh_shape), *map(LayoutRules, (self.layout, self.storage_layout)))

    @property
    def peak_bytes(self) -> int:
        return self.compiled_peak_bytes or self.estimated_peak_bytes

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self) | {"estimate_only": self.compiled_peak_bytes is None}
        return {k: v for k, v in fields.items() if v is not None and k != "memory_over_step"}
