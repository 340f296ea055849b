"""Flags that several commands share."""

import argparse
from collections.abc import Callable

import torch


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is too few; expected at least {least}")
        return int(text)

    return count


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="cpu|cuda[:N]", help="default: the first GPU, or else the CPU")


def choose_device(name: str | None) -> torch.device:
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    kind, _, index = (name or "cuda").partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise ValueError(f"--device is {name!r}; expected cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device is {name}, and PyTorch sees {torch.cuda.device_count()} GPUs")
    device = torch.device("cuda", int(index or 0))
    torch.cuda.set_device(device)
    return device
