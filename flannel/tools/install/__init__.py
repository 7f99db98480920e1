"""Putting pyflannel on a node, and taking it off. Each is planned whole, and then carried out."""

from collections.abc import Callable
from typing import NamedTuple

HOME = ".pyflannel"  # In the plugin directory, so that an installing pod needs no other mount.


class Step(NamedTuple):
    text: str
    do: Callable[[], object]
