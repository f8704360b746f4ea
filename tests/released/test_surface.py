from pathlib import Path

import yaml

from tests.released.surface import public_surface

RELEASED = yaml.safe_load(Path(__file__).with_name("surface.yaml").read_text())


def lacking(surface, wanted):
    def flatten(things):
        return {(name, part) for name, parts in things.items() for part in ["", *parts]}

    return sorted(flatten(wanted) - flatten(surface))


def test_nothing_that_was_released_is_gone_or_changed():
    assert lacking(public_surface(), RELEASED) == []


def test_nothing_is_public_by_accident():
    """What is meant to stay for ever goes into surface.yaml, as surface.py says."""
    assert lacking(RELEASED, public_surface()) == []
