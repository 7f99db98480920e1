"""A node list that stops before its end."""

import json

import pytest
import yaml

from flannel.errors import FlannelError, SetupError
from flannel.stores.file import FileStore
from tests.support.windows_node import OVERLAY

WHOLE = """\
nodes:
  - name: n1
    podCIDR: 10.244.1.0/24
    publicIP: 192.168.1.111
  - name: n2  # The till.
    podCIDR: 10.244.2.0/24
    publicIP: 192.168.1.112
  - podCIDR: 10.244.3.0/24
    publicIP: 192.168.1.113
    name: n33
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "nodes.yaml"


def started(path):
    return FileStore(str(path), "n1", OVERLAY, copy=f"{path}.copy")


def addresses(store):
    return {name: str(lease.ipv4.public_ip) for name, lease in store.listing().items()}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (WHOLE, "utf-8"),
        (WHOLE.replace("\n", "\r\n"), "utf-8-sig"),
        (WHOLE.replace("\n", "\r\n"), "utf-16"),
        (json.dumps(yaml.safe_load(WHOLE), indent=1), "utf-8"),
    ],
)
def test_no_cut_inside_a_line_changes_a_lease_even_over_a_restart(path, text, encoding):
    path.write_bytes(text.encode(encoding))
    running = started(path)
    before = addresses(running)
    inside = [at for at in range(1, len(text)) if not {*text[at - 1 : at + 1]} & {"\r", "\n"}]
    for at in inside:
        path.write_bytes(text[:at].encode(encoding))
        assert addresses(running) == addresses(started(path)) == before, text[:at]


def test_a_newer_list_that_is_cut_short_is_reported(path):
    path.write_text(WHOLE)
    before = addresses(store := started(path))
    newer = "# Changed today.\n" + WHOLE.replace(".111", ".101")
    path.write_text(newer[: newer.index(".112") + 3], newline="\r\n")
    watch = store.watch()
    assert next(watch).leases.keys() == before.keys()
    with pytest.raises(FlannelError, match="cut short inside line 8"):
        next(watch)


def test_an_empty_file_is_refused(path):
    path.write_text(WHOLE)
    (store := started(path)).listing()
    path.write_text("")
    with pytest.raises(SetupError, match="nodes is missing"):
        store.listing()


@pytest.mark.parametrize(
    ("edited", "last"),
    [
        (WHOLE.rstrip(), ("n33", "192.168.1.113")),
        (WHOLE[: WHOLE.index("  - podCIDR")], ("n2", "192.168.1.112")),
        (WHOLE[: WHOLE.index("\n  - podCIDR")], ("n2", "192.168.1.112")),
        (WHOLE[: WHOLE.index(".112")] + ".11\n", ("n2", "192.168.1.11")),
        (WHOLE[: WHOLE.index(".112")] + ".12", ("n2", "192.168.1.12")),
    ],
)
def test_an_edit_is_followed_with_or_without_a_final_newline(path, edited, last):
    path.write_text(WHOLE)
    (store := started(path)).listing()
    path.write_text(edited)
    assert addresses(store).popitem() == last
