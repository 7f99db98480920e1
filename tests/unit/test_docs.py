import argparse
import json
import re
import tomllib

import pytest

from flannel.cli import pyflannel
from flannel.cli.commands.config import generate
from flannel.model.faults import FaultKind
from tests.support.calls import SUBNET_ENV
from tests.support.tools import ROOT, examples


def test_every_link_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall("^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors, (page.name, name, anchor)


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_path_that_a_page_names_exists(page):
    text = (ROOT / page).read_text()
    paths = re.findall(r"`(\w[\w./-]*(?:/[\w.-]*|\.py|\.toml))`", text)
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_diagram_has_the_layers_that_lint_holds():
    (diagram,) = examples("architecture.md", "text")
    rows = [row for line in diagram.splitlines() if (row := re.findall(r"(\S+)/ ", line))]
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contracts = {each["name"]: each for each in settings["tool"]["importlinter"]["contracts"]}
    packages, layers = (
        [layer.split(" | ") for layer in contracts[name]["layers"]]
        for name in ("Imports run one way", "flannel's layers import only from those below")
    )
    folders = [[f"flannel/{name}" for name in layer] for layer in layers[:-1]]  # Then loose files.
    assert rows == folders + packages[1:]
    assert all((ROOT / path).is_dir() for row in rows for path in row)


def test_every_kind_of_fault_is_documented():
    section = (ROOT / "docs/flanneld.md").read_text().partition("# Kinds of peer fault")[2]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    assert set(re.findall("`(.*?)`", cells)) == {kind.value for kind in FaultKind}


def test_the_readmes_command_installs_the_readmes_conflist(client):
    ((_, *arguments),) = map(str.split, examples("../README.md", "powershell"))
    (shown,) = examples("../README.md", "json")
    options = pyflannel._parser().parse_args(arguments, argparse.Namespace(client=client))
    path, written = next(iter(generate(options).files.items()))
    assert json.loads(written) == json.loads(shown)
    assert f"`{path}`" in (ROOT / "README.md").read_text()


def test_the_conflist_attaches_a_pod(on_hns, sim, tmp_path):
    (conflist,) = map(json.loads, examples("plugins.md", "json"))
    sim.add_network(conflist["name"], "Overlay")
    (tmp_path / "env").write_text(SUBNET_ENV)
    here = {"dataDir": str(tmp_path)}
    config = conflist | conflist["plugins"][0] | here | {"ipam": here}
    assert on_hns("ADD", config | {"subnetFile": str(tmp_path / "env")}).address() == "10.244.1.2"
