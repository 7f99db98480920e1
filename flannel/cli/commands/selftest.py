"""pyflannel selftest."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager

import hns
from cni import files
from flannel.cli.commands import Commands, add_json, on_windows
from flannel.cli.terminal import is_confirmed, note

_LINK_WARNING = """\
The overlay and bridge checks make a network on this host's adapter. That can cut the host off for
about 25 s, up to four times, and end remote sessions. Routes that are lost are put back."""


def register(commands: Commands) -> None:
    summary = "check our assumptions against this machine's HNS, on scratch networks"
    selftest = commands.add("selftest", _selftest, summary, "--yes --record hns.json")
    selftest.add_argument("--yes", action="store_true", help="also run what can cut the host off")
    selftest.add_argument(
        "--record", metavar="FILE", help="save the HNS calls, without host names, addresses or MACs"
    )
    add_json(selftest)


def _selftest(options: argparse.Namespace) -> int:
    from flannel.tools.selftest import suite

    client, findings = on_windows(options, "selftest"), []
    hns_version = client.version()

    def report(finding: suite.Finding) -> None:
        findings.append(finding)
        if not options.json:
            times = (f"{step} {ms:.1f} ms" for step, ms in (finding.milliseconds or {}).items())
            said = finding.detail or ", ".join(times)
            detail = f"\n{'':13}{said}" if said else ""
            print(f"{finding.verdict:13}{finding.check}: {finding.assumption}{detail}", flush=True)

    with _recorded(client, hns_version, options.record):
        note(_LINK_WARNING)
        suite.run(client, report, may_cut_link=options.yes or is_confirmed("Run them too?"))
    verdicts = [finding.verdict for finding in findings]
    if options.json:
        listed = [finding._asdict() for finding in findings]
        print(json.dumps({"hnsVersion": str(hns_version), "checks": listed}, indent=1))
    else:
        counts = (f"{verdicts.count(each)} {each}" for each in ("held", "failed", "not checked"))
        print(f"HNS {hns_version}: {', '.join(counts)}")
    return int("failed" in verdicts)


@contextmanager
def _recorded(client: hns.Client, version: hns.Version, path: str | None) -> Iterator[None]:
    """Save the block's HNS calls, even if it is interrupted."""
    from flannel.tools.selftest import recording, suite

    if not path:
        yield
        return
    ways = ((each.name, each.addresses[0]) for each in suite.way_out(client.host))
    adapter, address = next(ways, ("", None))
    # A path that cannot be written is refused before the host's link is cut.
    if files.read(path) is None:
        files.create(path, b"", 0o644)
    with client.recording() as exchanges:
        try:
            yield
        finally:
            files.replace(path, recording.render(exchanges, version, adapter, address), 0o644)
            note(f"wrote {len(exchanges)} calls to {path}")
