"""A fit's diagnosis: its findings and metrics."""

import textwrap
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from taskzoo.datasets.display import format_html
from taskzoo.datasets.messages import join_messages


class ConvergenceWarning(UserWarning):
    """Inference may not have worked. `fit.diagnose()` says why, and what to do."""


@dataclass(frozen=True)
class Finding:
    """A "failure" of inference, a "misfit" of the model to the data, or a "note" on interpreting the results."""

    kind: Literal["failure", "misfit", "note"]
    name: str
    message: str
    remedy: str

    def __str__(self) -> str:
        return join_messages(" ", [f"[{self.kind}: {self.name}]", self.message, self.remedy])


@dataclass(frozen=True, repr=False)
class Diagnosis:
    findings: tuple[Finding, ...]
    #: The metrics behind `ok`, such as "r_hat", "ess", "divergences" or "pareto_k".
    figures: dict[str, float]

    @property
    def ok(self) -> bool:
        """Whether inference worked. A misfit or a note does not change this."""
        return all(finding.kind != "failure" for finding in self.findings)

    @property
    def verdict(self) -> str:
        """`ok` and `figures`, as one sentence."""
        figures = ", ".join(f"{name} {value:.4g}" for name, value in self.figures.items())
        return ("Inference worked" if self.ok else "Inference FAILED") + (f" ({figures})." if figures else ".")

    def __repr__(self) -> str:
        lines = (textwrap.fill(f"- {finding}", 100, subsequent_indent="  ") for finding in self.findings)
        return "\n".join([self.verdict, *lines])

    def _repr_html_(self) -> str:
        return format_html(repr(self))


def warn_of_failures(findings: Iterable[Finding], stacklevel: int = 3) -> None:
    """Warn once with the failures among `findings`, if there are any. `stacklevel` is that of `warnings.warn`."""
    if messages := [finding.message + " " + finding.remedy for finding in findings if finding.kind == "failure"]:
        warnings.warn(join_messages("\n", messages), ConvergenceWarning, stacklevel=stacklevel)
