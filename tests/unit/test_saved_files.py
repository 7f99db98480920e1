"""Every reader, on files as people's editors and PowerShell save them."""

import json
import re

import pytest
import yaml

from cni import subnet_env, text
from cni.config import Field
from flannel.clients import kubeconfig_format
from flannel.errors import SetupError
from flannel.inputs.reading import load_json, reading
from flannel.model import netconf
from flannel.stores import file
from flannel.tools.config import review
from flannel.tools.config.rehearsal import rehearse
from tests.support.calls import SUBNET_ENV, policies, stock_conflist, v2
from tests.support.hosts import MIXED_NET_CONF
from tests.support.windows_node import OVERLAY

DELEGATE = {
    "type": "win-overlay",
    "mtu": 1400,
    "loopbackDSR": True,
    "policies": policies(v2("OutBoundNAT", Exceptions=["10.96.0.0/12"], MaxPortPoolUsage=100)),
}
CONFLIST = {"name": "flannel.4096", "plugins": [{"type": "flannel", "delegate": DELEGATE}]}
NODES = {"nodes": [{"name": 1, "publicIP": "192.0.2.11", "podCIDR": "10.244.1.0/24"}]}
EXEC = {"apiVersion": "v1", "command": "login", "args": [7, ""], "env": [{"name": "A", "value": 1}]}
KUBECONFIG = {
    "current-context": 1,
    "contexts": [{"name": 1, "context": {"cluster": "c", "user": "u"}}],
    "clusters": [
        {"name": "c", "cluster": {"server": "https://a", "insecure-skip-tls-verify": True}}
    ],
    "users": [{"name": "u", "user": {"tokenFile": "token", "exec": EXEC}}],
}
MANIFEST = {
    "kind": "ConfigMap",
    "metadata": {"name": "flannel"},
    "data": {
        "cni-conf.json": json.dumps(stock_conflist()),
        "net-conf.json": json.dumps(MIXED_NET_CONF),
    },
}


def read_conflist(path):
    with open(path, "rb") as saved:
        document = Field(text.parse_json(saved.read(), path))
    trial = rehearse(document, [OVERLAY.network], windows=True, ip_masq=True)
    return trial._replace(warnings=[each.lower() for each in trial.warnings])  # They quote keys.


def read_kubeconfig(path):
    config = kubeconfig_format.load(path)
    return config.cluster, config.user


def read_manifest(path):
    findings = review.review([path], review.Known(None, "linux"))
    return [(each.verdict, each.code) for each in findings]


def as_json(document):
    return json.dumps(document, indent=2)


def as_env(document):
    return "".join(f"{key}={value}\n" for key, value in document.items())


READERS = {
    "conflist": (read_conflist, as_json, CONFLIST),
    "net-conf": (lambda p: netconf.parse(load_json(p), windows=True), as_json, MIXED_NET_CONF),
    "subnet.env": (subnet_env.load, as_env, dict(re.findall("(.*)=(.*)", SUBNET_ENV))),
    "kubeconfig": (read_kubeconfig, yaml.safe_dump, KUBECONFIG),
    "node list": (lambda path: file.load(path, OVERLAY), yaml.safe_dump, NODES),
    "manifest": (read_manifest, yaml.safe_dump, MANIFEST),
}


def changed(document, key=lambda key: key, scalar=lambda value: value):
    if isinstance(document, dict):
        return {key(name): changed(value, key, scalar) for name, value in document.items()}
    if isinstance(document, list):
        return [changed(item, key, scalar) for item in document]
    return scalar(document)


def no_break_indents(content):
    return re.sub("(?m)^ +", lambda match: "\u00a0" * len(match[0]), content)


FORMS = {
    "BOM": lambda dump, document: dump(document).encode("utf-8-sig"),
    "UTF-16": lambda dump, document: dump(document).replace("\n", "\r\n").encode("utf-16"),
    "CRLF": lambda dump, document: dump(document).replace("\n", "\r\n").encode(),
    "key case": lambda dump, document: dump(changed(document, key=str.swapcase)).encode(),
    "strings": lambda dump, document: dump(changed(document, scalar=str)).encode(),
    "no-break spaces": lambda dump, document: no_break_indents(dump(document)).encode(),
}


@pytest.fixture
def read(tmp_path):
    def call(reader, content):
        (path := tmp_path / "input").write_bytes(content)
        with reading(str(path)):
            return READERS[reader][0](str(path))

    return call


def plain(reader):
    _, dump, document = READERS[reader]
    return dump(document)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reader", READERS)
def test_the_result_is_that_of_the_plain_file(read, reader, form):
    expected = read(reader, plain(reader).encode())
    assert "fail" not in str(expected)
    assert read(reader, FORMS[form](*READERS[reader][1:])) == expected


def test_subnet_env_takes_quotes_comments_and_blank_lines(read):
    content = (
        '# by hand\n\nexport FLANNEL_NETWORK="10.244.0.0/16"\n'
        "\u00a0\u00a0FLANNEL_SUBNET = '10.244.1.1/24'\n\nFLANNEL_MTU=1450 # less VXLAN\n"
        "FLANNEL_IPMASQ=True"
    )
    assert read("subnet.env", content.encode()) == subnet_env.parse(SUBNET_ENV)


@pytest.mark.parametrize(
    ("reader", "old", "new", "problem"),
    [
        (
            "conflist",
            "10.96.0.0/12",
            "<ServiceCIDR>",
            r"Exceptions\[0\]: .*replace the placeholder",
        ),
        ("conflist", '"10.96.0.0/12"', "<ServiceCIDR>", r"line \d+, .*replace the placeholder"),
        ("conflist", '"win-overlay"', r'"C:\k\win"', "line 7, .*double each backslash"),
        ("net-conf", "4789", "4789,", "line 6, column 17; remove the trailing comma"),
        ("net-conf", "4789", "4789 // Windows", "line 6, .*remove the comment"),
        ("net-conf", '"vxlan"', "\u201cvxlan\u201d", "line 4, .*straight double quotes"),
        ("net-conf", "\n}", "", "ends too soon"),
        ("net-conf", "4789", "70000", "Backend.Port: 70000 is not a whole number from 0 to 65535"),
        ("net-conf", "4789", '4789, "Port": 8472', "'Port' is given twice in one object; keep"),
        ("net-conf", "4789", '4789, "port": 8472', "Backend.Port: given twice, as Port and port"),
        ("subnet.env", "10.244.0.0/16", "${CIDR}", "FLANNEL_NETWORK: .*replace the placeholder"),
        ("subnet.env", "MTU=", "MTU ", "line 3 is not NAME=value"),
        ("node list", "  podCIDR", "  name: n2\n  podCIDR", "line 3: 'name' is given twice"),
        ("node list", "  podCIDR", "\tpodCIDR", "line 3: .*indent with spaces"),
        ("kubeconfig", "true", "maybe", "insecure-skip-tls-verify: 'maybe' is not true or false"),
        ("kubeconfig", "    server:", "    Server: b\n    server:", "server: given twice"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named_with_its_fix(read, reader, old, new, problem):
    assert old in plain(reader)
    with pytest.raises(SetupError, match=f"input.*{problem}"):
        read(reader, plain(reader).replace(old, new).encode())


def test_a_key_that_is_repeated_with_one_value_is_not_ambiguous(read):
    content = plain("net-conf").replace("4789", '4789, "Port": 4789, "port": 4789')
    assert read("net-conf", content.encode()) == [OVERLAY]
