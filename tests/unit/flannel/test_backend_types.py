"""A backend is a type with a part in each layer, and other code seldom asks which it is."""

import re
from ipaddress import ip_network

import pytest

from cni.config import Field
from flannel.backends.interface import backend_module
from flannel.model.netconf import TYPES
from tests.support.tools import ROOT

NAME = "|".join(f'"{name}"' for name in TYPES)
CLASS = "|".join(kind.__name__ for kind in TYPES.values())
# A kernel link's kind is also called "vxlan", and says nothing of the configured backend.
QUESTION = re.compile(
    rf"is_vxlan|is_host_gw|(?<!link\.kind) [=!]= ({NAME})|({NAME}) [=!]= | in [({{\[]({NAME})"
    rf"|(isinstance\(.*|is |is not |case |[=!]= )({CLASS})\b|case ({NAME})"
    r'|config\.(hns_type|endpoint_kind|windows_plugin) [=!]= "'
)


def test_at_most_six_places_ask_which_backend_it_is():
    places = [
        f"{path.relative_to(ROOT)}: {match[0]}"
        for path in ROOT.glob("flannel/**/*.py")
        for match in QUESTION.finditer(path.read_text())
    ]
    assert 0 < len(places) <= 6, places


@pytest.mark.parametrize("kind", TYPES.values())
def test_every_backend_has_its_part_in_each_layer(kind):
    config = kind.read(Field({}), ip_network("10.244.0.0/16"), windows=False)
    parts = [
        backend_module("flannel.backends.linux", config).DATAPATH,
        backend_module("flannel.backends.windows", config).DATAPATH,
        backend_module("flannel.tools.doctor.backends", config).CHECKS,
    ]
    assert not any(getattr(part, "__abstractmethods__", None) for part in parts)
