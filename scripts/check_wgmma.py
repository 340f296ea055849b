"""Checks compiled kernels: nothing may write a register that a running wgmma still reads.

ptxas lets a loop's next turn overwrite a wgmma's metadata, with no warning. The simulator runs the source and
cannot see that, so this follows every path through the machine code.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([^\s;]+)([^;]*);")
REGISTER = re.compile(r"R(\d+)(?:\.reuse)?")
READS_ITS_FIRST_OPERAND = ("ST", "BAR", "WARPSYNC")
MOST_BATCHES = 4  # no kernel waits further back, and a bound keeps the walk finite

# The registers that each unfinished batch reads, oldest first. The last batch is still open.
Batches = tuple[frozenset[int], ...]


def read_by_wgmma(name: str, operands: list[str]) -> set[int]:
    """Its operand a, if that is in registers, and its metadata, which is the last register that it names."""
    numbers = [int(found[1]) for each in operands if (found := REGISTER.fullmatch(each))]
    a = range(numbers[1], numbers[1] + 4) if REGISTER.fullmatch(operands[1]) else ()
    return {*a, *(numbers[-1:] if ".SP" in name else ())}


def written_by(name: str, operands: list[str]) -> range:
    if name.startswith(READS_ITS_FIRST_OPERAND) or not (found := REGISTER.fullmatch(operands[0])):
        return range(0)
    count = 4 if ".128" in name else 2 if ".64" in name or "WIDE" in name or name == "CS2R" else 1
    return range(int(found[1]), int(found[1]) + count)


def hazards(listing: str) -> Iterator[str]:
    code = INSTRUCTION.findall(listing)
    index_of = {int(address, 16): at for at, (address, *_) in enumerate(code)}
    paths: list[tuple[int, Batches]] = [(0, (frozenset(),))]
    seen = set()
    while paths:
        at, batches = state = paths.pop()
        if state in seen or at == len(code):
            continue
        seen.add(state)
        address, predicate, name, rest = code[at]
        operands = [each.strip() for each in rest.split(",")]
        if "GMMA" in name:
            batches = (*batches[:-1], batches[-1] | read_by_wgmma(name, operands))
            if "gsb0" in operands:
                batches = (*batches[-MOST_BATCHES:], frozenset())
        elif name.startswith("WARPGROUP.DEPBAR"):
            batches = batches[-1 - int(operands[1], 16) :]
        elif name.startswith("BRA"):
            paths.append((index_of[int(operands[-1], 16)], batches))
        elif any(number in batch for number in written_by(name, operands) for batch in batches):
            yield f"{address}: {name}{rest}"
        if predicate or not (name == "EXIT" or (name == "BRA" and len(operands) == 1)):
            paths.append((at + 1, batches))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cuobjdump")
    parser.add_argument("images", nargs="+")
    options = parser.parse_args()
    checked = faults = 0
    for image in options.images:
        listing = subprocess.check_output([options.cuobjdump, "-sass", image], text=True)
        for kernel in (each for each in listing.split("Function : ")[1:] if "GMMA" in each):
            checked += 1
            for hazard in sorted(set(hazards(kernel))):
                faults += 1
                print(f"{kernel.split()[0]} overwrites a register of a running wgmma at {hazard}")
    print(f"{checked} kernels, {faults} faults")
    return faults > 0 or checked == 0


if __name__ == "__main__":
    sys.exit(main())
