"""Fits the terms of the GPU cost models to the rows of `thinmat-bench --kernel '*' --json FILE`."""

import argparse
import ctypes
import json
import math
import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

DTYPES = {"fp32": 1, "fp16": 2, "bf16": 3, "int8": 7, "fp8": 8, "int4": 9, None: 0}
OPERATIONS = ("linear", "sdd", "gated_mlp")
NAME = re.compile(rf"(?:block(\d+)_)?({'|'.join(OPERATIONS)})(?:_(fp8|int8|int4))?(?:_(\w+))?")
GROUPED = re.compile(r"grouped_(\d+)_of_(\d+)")
TERM = re.compile(r"(\w+) = ([\d.e+-]+)")
# How hard a term is held to its present value, in rows. A term that no row depends on then stays as it is.
INERTIA = 0.005
SHARED_ERROR_FORGIVEN = 0.7
# Regret counts too, smoothed so that estimates about this close make a toss-up.
REGRET_WEIGHT, TOSS_UP = 1.0, 0.02


class Card(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("major", "minor", "shared_bytes", "l2_bytes")),
        ("cluster_slots", ctypes.c_int32 * 8),
        ("bytes_per_us", ctypes.c_double),
    )


class Request(ctypes.Structure):
    _fields_ = (
        ("gpu", ctypes.POINTER(Card)),
        ("kernel", ctypes.c_char_p),
        ("case", ctypes.c_int64 * 10),
        ("density", ctypes.c_double),
        ("us", ctypes.c_double),
    )


class Models:
    """The library's estimates for measured rows, as its terms vary."""

    def __init__(self, library: Path, sources: Path, results: list[dict[str, Any]]) -> None:
        self.library = ctypes.CDLL(str(library.resolve()))
        self.library.thin_last_error.restype = ctypes.c_char_p
        lists = {
            path: "".join(re.findall(r"COST_TERMS\b[^;]*;", re.sub(r"(?s)/\*.*?\*/", "", path.read_text())))
            for path in sources.rglob("*.c")
        }
        self.files = {name: path for path, text in lists.items() for name, _ in TERM.findall(text)}
        self.terms = {name: ctypes.c_double.in_dll(self.library, name) for name in self.files}
        self.rows: list[dict[str, Any]] = []
        requests = []
        for result in results:
            gpu = Card(
                **result["gpu"] | {"cluster_slots": tuple(result["gpu"]["cluster_slots"])},
                bytes_per_us=result["bytes_per_us"],
            )
            for row in result["rows"]:
                if name := NAME.fullmatch(GROUPED.sub("linear", row["operation"])):
                    grouped = GROUPED.match(row["operation"])
                    active, experts = map(int, grouped.groups()) if grouped else (1, 0)
                    block, operation, values, x = name.groups()
                    kind = (
                        OPERATIONS.index(operation),
                        int(block or 1),
                        DTYPES[row["dtype"]],
                        DTYPES[values],
                        bool(x),
                        x in ("fp8", "int8"),
                    )
                    case = *kind, experts, row["out"], row["in"], active * row["tokens"]
                    requests.append(
                        Request(ctypes.pointer(gpu), row["kernel"].encode(), case, row["density"])
                    )
                    self.rows.append(row | {"case": (result["device"], *case, row["density"])})
        self.requests = (Request * len(requests))(*requests)

    def estimates(self) -> list[float]:
        if self.library.estimate(self.requests, ctypes.c_int64(len(self.rows))):
            raise ValueError(self.library.thin_last_error().decode())
        return [each.us for each in self.requests]

    def by_case(self) -> list[list[tuple[float, float]]]:
        """Each case's kernels, as their estimated and their measured time."""
        cases = defaultdict(list)
        for us, row in zip(self.estimates(), self.rows, strict=True):
            cases[row["case"]].append((us, row["sparse_us"]))
        return list(cases.values())

    def loss(self) -> float:
        """Only the choice matters, so slow kernels count less, as does an error that all kernels share."""
        total = 0.0
        for case in self.by_case():
            best = min(us for _, us in case)
            errors = [((best / us) ** 4, math.log(estimate / us)) for estimate, us in case]
            shared = sum(weight * error for weight, error in errors) / sum(weight for weight, _ in errors)
            total += sum(weight * (error - SHARED_ERROR_FORGIVEN * shared) ** 2 for weight, error in errors)
            least = min(estimate for estimate, _ in case)
            odds = [((least / estimate) ** (1 / TOSS_UP), math.log(us / best)) for estimate, us in case]
            total += REGRET_WEIGHT * sum(odd * regret for odd, regret in odds) / sum(odd for odd, _ in odds)
        return total

    def summary(self) -> str:
        """Regret is how much slower the chosen kernel is than the fastest."""
        cases = self.by_case()
        regrets = [min(case)[1] / min(us for _, us in case) - 1 for case in cases]
        squares = [math.log(estimate / us) ** 2 for case in cases for estimate, us in case]
        error = math.expm1(math.sqrt(statistics.mean(squares)))
        return f"error {error:.1%}, regret {statistics.mean(regrets):.1%}, worst {max(regrets):.1%}"

    def fit(self, names: list[str]) -> None:
        """A pattern search, since the models take maxima and have no useful gradient there."""
        start = {name: self.terms[name].value for name in names}

        def objective() -> float:
            return self.loss() + INERTIA * sum(
                math.log(self.terms[name].value / start[name]) ** 2 for name in names
            )

        best, step = objective(), 0.3
        while step > 0.002:
            before = best
            for name, factor in ((name, factor) for name in names for factor in (1 + step, 1 / (1 + step))):
                self.terms[name].value = (old := self.terms[name].value) * factor
                if (tried := objective()) < best:
                    best = tried
                else:
                    self.terms[name].value = old
            step /= 1 if best < 0.998 * before else 2

    def fit_break_even(self) -> None:
        """Where a straight line through the best times of large layers, by density, meets dense."""
        points: dict[str, dict[object, tuple[float, float]]] = defaultdict(dict)
        for row in sorted(self.rows, key=lambda row: -row["sparse_us"]):
            if (
                (name := re.fullmatch(r"block(\d+)_linear", row["operation"]))
                and row["tokens"] >= 1024
                and row["dense_us"]
            ):
                term = f"break_even_{'fp32_' * (row['dtype'] == 'fp32')}{name[1]}"
                points[term][row["case"]] = 1 - row["density"], row["sparse_us"] / row["dense_us"]
        for term, found in points.items():
            empty, times = zip(*found.values(), strict=True)
            if len(set(empty)) > 1:
                slope, intercept = statistics.linear_regression(empty, times)
                self.terms[term].value = min(max((1 - intercept) / slope, 0), 0.99)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="what the CMake target thinmat-estimate builds")
    parser.add_argument("results", type=Path, nargs="+", help="JSON from thinmat-bench on a GPU")
    parser.add_argument("--terms", default="", help="a regular expression for the terms that may change")
    parser.add_argument("--sources", type=Path, default=Path(__file__).parents[1] / "src")
    parser.add_argument("--write", action="store_true", help="put the new values into the sources")
    options = parser.parse_args()
    results = [json.loads(path.read_bytes()) for path in options.results]
    if not all("gpu" in each for each in results):
        parser.error("these results do not describe a GPU; measure them with thinmat-bench")
    models = Models(options.library, options.sources, results)
    if not models.rows:
        parser.error(f"there are no rows of {', '.join(OPERATIONS)}")
    old = {name: term.value for name, term in models.terms.items() if re.search(options.terms, name)}
    print(f"{len(models.rows)} rows\nbefore: {models.summary()}")
    models.fit(list(old))
    models.fit_break_even()
    print(f"after: {models.summary()}")
    for name in (name for name in old if models.terms[name].value != old[name]):
        value, path = f"{models.terms[name].value:.3g}", models.files[name]
        print(f"{name}: {old[name]:.3g} -> {value}")
        if options.write:
            path.write_text(re.sub(rf"\b{name} = [\d.e+-]+", f"{name} = {value}", path.read_text(), count=1))


if __name__ == "__main__":
    main()
