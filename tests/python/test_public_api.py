"""A program written against one release must work with every later one."""

from pathlib import Path

import public_api


def test_public_api_is_as_recorded():
    recorded = set((Path(__file__).parent / "data/public_api.txt").read_text().splitlines())
    present = set(public_api.lines())
    assert not sorted(recorded - present), "these are promised to users, and must stay"
    assert not sorted(present - recorded), "these are new: if they are meant for ever, see public_api.py"
