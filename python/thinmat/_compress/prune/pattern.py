"""The patterns that pruning can make, which are more than those that can be packed."""

import re
from dataclasses import dataclass
from numbers import Real

from thinmat._weights.formats import PATTERNS, TWO_FOUR

# The values of thin_pattern.
N_M, UNSTRUCTURED = 2, 3
MAX_GROUP = 64


@dataclass(frozen=True)
class Pattern:
    name: str
    code: int
    kept: int = 0
    group: int = 0
    sparsity: float = 0.0

    @property
    def has_kernel(self) -> bool:
        return self.name in PATTERNS

    @property
    def is_blocks(self) -> bool:
        return self.has_kernel and self.code != TWO_FOUR.code


def parse_pattern(pattern: str | float, sparsity: float | None = None) -> Pattern:
    if pattern == "2:4":
        if sparsity not in (None, 0.5):
            raise ValueError(f"sparsity is {sparsity}, and 2:4 always zeroes half")
        return Pattern("2:4", TWO_FOUR.code, 2, 4)
    if isinstance(pattern, str) and pattern in PATTERNS:
        if sparsity is None or not 0 <= sparsity <= 1:
            raise ValueError(
                f"sparsity is {sparsity}; {pattern} needs the share of blocks to zero, from 0 to 1"
            )
        return Pattern(pattern, PATTERNS[pattern].code, sparsity=sparsity)
    if isinstance(pattern, Real) and not isinstance(pattern, bool) and 0 <= float(pattern) <= 1:
        found = Pattern(f"{100 * float(pattern):.4g}% unstructured", UNSTRUCTURED, sparsity=float(pattern))
    elif isinstance(pattern, str) and (match := re.fullmatch(r"([1-9]\d?):([1-9]\d?)", pattern, re.ASCII)):
        found = Pattern(pattern, N_M, int(match[1]), int(match[2]))
        if not found.kept <= found.group <= MAX_GROUP:
            raise ValueError(
                f"pattern is {pattern!r}; n:m keeps n of each m, so expected n <= m <= {MAX_GROUP}"
            )
    else:
        raise ValueError(
            f"pattern is {pattern!r}; expected one of {list(PATTERNS)}, another n:m, "
            "or the share of values to zero, from 0 to 1"
        )
    if sparsity is not None:
        raise ValueError(f"sparsity is only for block patterns, and the pattern is {found.name}")
    return found
