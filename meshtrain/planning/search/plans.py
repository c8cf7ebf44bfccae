"""A plan, and what is estimated of it."""

import dataclasses
from typing import Any, Literal

from meshtrain.language.shapes import Pairs, Shape
from meshtrain.lowering.sharding.layout import Layout, LayoutRules

PlanObjective = Literal["time", "memory"]  # The least step time that fits, or the least memory.


@dataclasses.dataclass(frozen=True)
class Choices:
    """The six settings that a plan consists of. For a search, None leaves one free."""

    mesh_shape: Pairs | None = None
    layout: Pairs | None = None
    storage_layout: Pairs | None = None
    remat: str | None = None
    microbatches: int | None = None
    offload: str | None = "none"


@dataclasses.dataclass(eq=False)
class Plan:
    """Six settings, with the time and memory of a step under them. Bytes are for one device.

    Attributes:
        estimated_host_bytes: What is offloaded to the host, and the copy that a save makes there.
        fits: Whether the peak is within a device's memory, and the host bytes within its share
            of the host's. An estimate, until the plan is compiled.
        limiting_factor: "memory size" or "host memory size" if it does not fit. Otherwise what
            takes the longest: "compute", "memory traffic", "offload" or the name of a collective.
        seconds: Of compute, offload and each collective. They overlap, so may exceed the step.
        collective_bytes: What each collective works on, over a whole step.
        peak_bytes_by_kind: The peak, as variables, slots (optimizer state), gradients, activations
            and temporaries.
        largest_tensors: The names and bytes of the largest at the peak.
        memory_over_step: For each of those kinds, its bytes at each moment of the step.
        compiled_peak_bytes: The compiler's figure, if the plan was compiled.
        compiled_seconds: If it was compiled for GPUs, the parts of the step by that program: its
            products, attention, other kernels and waiting. They too are estimates.
        is_own: Whether this is the user's own plan, which the settings give with nothing solved.
    """

    mesh_shape: str
    layout: str
    storage_layout: str
    remat: str
    microbatches: int
    offload: str
    estimated_step_seconds: float
    estimated_peak_bytes: int
    estimated_host_bytes: int
    fits: bool
    limiting_factor: str
    seconds: dict[str, float]
    collective_bytes: dict[str, int]
    peak_bytes_by_kind: dict[str, int]
    largest_tensors: list[tuple[str, int]]
    memory_over_step: dict[str, list[int]] = dataclasses.field(repr=False)
    compiled_peak_bytes: int | None = None
    compiled_seconds: dict[str, float] | None = None
    is_own: bool = False

    @property
    def choices(self) -> Choices:
        """The settings alone."""
        return Choices(**{name: getattr(self, name) for name in vars(Choices())})

    @property
    def rules(self) -> Layout:
        """The mesh shape and both layouts, parsed."""
        return Layout(
            Shape(self.mesh_shape), LayoutRules(self.layout), LayoutRules(self.storage_layout)
        )

    @property
    def peak_bytes(self) -> int:
        """The compiler's figure if there is one, and else the estimate."""
        return self.compiled_peak_bytes or self.estimated_peak_bytes

    @property
    def step_seconds(self) -> float:
        """From the compiled program if there is one, and else from the search's model."""
        if not self.compiled_seconds:
            return self.estimated_step_seconds
        return sum(self.compiled_seconds.values()) + self.seconds.get("sampling", 0)

    def as_json(self) -> dict[str, Any]:
        """The plan's entry in `plan.json`."""
        fields = dataclasses.asdict(self)
        del fields["memory_over_step"]
        fields["compiled_step_seconds"] = self.step_seconds if self.compiled_seconds else None
        fields["estimate_only"] = self.compiled_peak_bytes is None
        return {name: value for name, value in fields.items() if value is not None}
