"""The flags that earlier installs were given, and how new ones replace them."""

import os
from collections.abc import Iterator, Mapping, Sequence

from flannel.daemon import flags, secrets
from flannel.errors import SetupError
from flannel.inputs.host_process import in_sandbox
from flannel.tools.config.daemon_flags import INTERFACE
from flannel.tools.config.presets import PRESETS
from flannel.tools.install.ledger import Given, Ledger

_PATHS = ("kubeconfig", "conf-dir", "bin-dir", "net-config-path", "nodes-file")
_IN_SANDBOX = ("kubeconfig", "net-config-path", "nodes-file")
_TUNNEL = ("vni", "port", "mtu")
# A flag that is given now, and the remembered ones that no longer fit. "--" marks flanneld's.
_REPLACES = {
    "backend": _TUNNEL,
    "vni": ("port",),
    "net-config-path": ("backend", "cluster-cidr", *_TUNNEL, "--net-config-path"),
    "kubeconfig": ("no-discovery", "--kubeconfig-file"),
    "node-name": ("--node-name",),
    "node-ip": tuple(f"--{name}" for name in INTERFACE),
    **{f"--{name}": ("node-ip", *(f"--{each}" for each in INTERFACE)) for name in INTERFACE},
    "preset": ("conf-dir", "bin-dir", "nodes-file"),
    "nodes-file": ("--kube-subnet-mgr", "--nodes-file"),
    "--nodes-file": ("--kube-subnet-mgr", "nodes-file"),
    "--kube-subnet-mgr": ("--nodes-file",),
}
# `install` works these out for itself each time.
_GENERATED = ("serve-cni", "report-status", "secrets-file", "net-config-path", *INTERFACE)


def of_command(own: Mapping[str, str | bool | None], daemon_words: Sequence[str]) -> Given:
    """`own` has install's flags. An empty value stays, to replace a remembered one."""
    found: dict[str, str | bool] = {
        name: value for name, value in own.items() if value or value == ""
    }
    if found.get("nodes-file"):
        found.setdefault("preset", "edge")
    for name in _PATHS:
        if path := str(found.get(name, "")):
            found[name] = os.path.abspath(in_sandbox(path) if name in _IN_SANDBOX else path)
    try:
        return Given(found, flags.as_written(daemon_words))
    except ValueError as error:
        raise SetupError(str(error)) from error


def recalled(ledger: Ledger) -> Given:
    """The first release kept no such record, but its service's flags show most of it."""
    if given := ledger.given:
        hidden = {n: [value] for name in given.secret for n, value in secrets.saved(name).items()}
        return Given(given.own, given.daemon | hidden)
    if not ledger.service:
        return Given()
    written = {"kube-subnet-mgr": ["false"], "ip-masq": ["false"]}
    for word in ledger.service.flags:
        name, _, value = word.removeprefix("--").partition("=")
        written[name] = [value]
    own: dict[str, str | bool] = {}
    usual = PRESETS["kubeadm"].on(windows=os.name == "nt")
    if (path := written.get("net-config-path", [""])[-1]) and path not in ledger.placed:
        own["net-config-path"] = path
    defaults = {"kube-subnet-mgr": "true", "ip-masq": "true", "kubeconfig-file": usual.kubeconfig}
    chosen = {
        name: values
        for name, values in written.items()
        if name not in _GENERATED and values[-1].lower() != defaults.get(name, "").lower()
    }
    return Given(own, chosen)


def merged(earlier: Given, now: Given, *, wants_service: bool) -> Given:
    changed = [name for name, value in now.own.items() if value != earlier.own.get(name)]
    changed += now.own.keys() & {"kubeconfig"}  # Even the same one asks for discovery.
    changed += [f"--{name}" for name in now.daemon]
    dropped = {each for name in changed for each in _REPLACES.get(name, ())}
    if "preset" not in earlier.own:  # It may only be spelling out the default.
        dropped -= {"conf-dir", "bin-dir"}
    if wants_service:
        dropped |= {"no-service", "with-python"}
    own = {name: value for name, value in earlier.own.items() if name not in dropped} | now.own
    daemon = {name: held for name, held in earlier.daemon.items() if f"--{name}" not in dropped}
    return Given(
        {name: value for name, value in own.items() if value},
        {name: values for name, values in (daemon | now.daemon).items() if any(values)},
    )


def forgotten(earlier: Given, in_effect: Given) -> dict[str, str]:
    """The earlier values that no longer hold, by flag. The node's files still have them."""
    gone = {n: str(value) for n, value in earlier.own.items() if in_effect.own.get(n) != value}
    return gone | {f"--{name}": "" for name in earlier.daemon.keys() - in_effect.daemon.keys()}


def for_ledger(given: Given) -> Given:
    """Any user can read the ledger, so it has only the names of the flags that hold a secret."""
    secret = [name for name, values in given.daemon.items() if flags.is_secret(name, values[-1])]
    public = {name: values for name, values in given.daemon.items() if name not in secret}
    return Given(given.own, public, sorted(secret))


def spelled(given: Given, *, without: Given) -> Iterator[str]:
    """For people."""
    own = {name: value for name, value in given.own.items() if name not in without.own}
    daemon = {name: values for name, values in given.daemon.items() if name not in without.daemon}
    shown = for_ledger(Given(own, daemon))
    for name, value in shown.own.items():
        yield f"--{name}" if value is True else f"--{name}={value}"
    if daemon:
        yield "--"
    yield from (f"--{name}={value}" for name, values in shown.daemon.items() for value in values)
    yield from (f"--{name}=..." for name in shown.secret)
