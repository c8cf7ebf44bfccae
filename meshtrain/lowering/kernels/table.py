"""A table of kernels for one kind of operation, and the choice among them.

A table is a ladder, from the most general kernel up to the fastest. A call gets the highest rung
that can do its work and that the machine has not refused. The lowering and the planner both choose
here, with the same `Target`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from meshtrain.language.errors import UserError, check_choice


class Rung(Protocol):
    """What every kernel says of itself. A call has an `operation` and a `target`.

    Attributes:
        name: What its setting calls it. `splash_512` is a variant of `splash`.
        platform: The one platform on which "auto" considers it, or None for all. A kernel for all
            is plain JAX, and needs no trial.
        errors: A regular expression for the compiler's errors that point to it.
    """

    name: str
    platform: str | None = None
    errors: str = ""

    def __hash__(self) -> int:
        return hash(self.name)

    def suits(self, call: Any) -> bool:
        """Whether "auto" considers it. A user may still name it for a call that it does badly."""
        return True

    def obstacles(self, call: Any) -> list[str]:
        """What it cannot do of this call. Each completes "NAME does not work with ..."."""
        return []


class Choice(NamedTuple):
    """A kernel, and why the one that was preferred is not used."""

    kernel: Any
    setting: str  # The macro that names a kernel of its table.
    reason: str = ""
    fallbacks: tuple[Any, ...] = ()  # The others that could do the work, the next best first.

    @property
    def binding(self) -> str:
        """The setting that names it, which is also how a `Target` lists it as refused."""
        return f"{self.setting}={self.kernel.name}"

    def __str__(self) -> str:
        return f"{self.kernel.name} ({self.reason})" if self.reason else self.kernel.name


class Table(NamedTuple):
    """The kernels that one setting chooses among, by name and with the fastest last."""

    setting: str
    kernels: Mapping[str, Rung]

    def named(self, wanted: str | Rung) -> list[Rung]:
        """The kernel that the user asked for, and then its variants. It is empty for "auto"."""
        if not isinstance(wanted, str):
            return [wanted]
        check_choice(self.setting.replace("_", " ").lower(), wanted, ["auto", *self.kernels])
        names = [name for name in self.kernels if f"{name}_".startswith(f"{wanted}_")]
        return [self.kernels[name] for name in reversed(names)]

    def suitable(self, call: Any) -> list[Rung]:
        """The kernels that "auto" considers, the fastest first."""
        platforms = (None, call.target.platform)
        kernels = reversed(list(self.kernels.values()))
        return [kernel for kernel in kernels if kernel.platform in platforms and kernel.suits(call)]

    def choose(self, call: Any, wanted: str | Rung, insists: bool = True) -> Choice:
        """The kernel that the user named or, for "auto", the best that can do all that `call` asks.

        Args:
            insists: Whether to refuse a named kernel that cannot do the work, or to take another.
        """
        candidates = named = self.named(wanted)
        if not (named and insists):
            candidates = [*named, *self.suitable(call)]
        reason = self._reason_against(candidates[0], call)
        able = [kernel for kernel in candidates if not self._reason_against(kernel, call)]
        if not able:
            raise UserError(f"{self.setting}: {reason} ({call.operation.source}); use 'auto'")
        return Choice(able[0], self.setting, reason, tuple(able[1:]))

    def _reason_against(self, kernel: Rung, call: Any) -> str:
        if obstacles := kernel.obstacles(call):
            return f"{kernel.name} does not work with {' or '.join(obstacles)}"
        is_refused = Choice(kernel, self.setting).binding in call.target.refused
        return f"{kernel.name} failed on this machine" if is_refused else ""
