"""What `pyflannel doctor --json` says, and the codes that its page explains."""

import json
import re

from tests.support.tools import ROOT


def documented_codes():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    section = page.partition("\n## doctor")[2].partition("\n## Support bundles")[0]
    cells = re.findall(r"^\| (`[a-z].*?) \|", section, re.M)
    return {code for cell in cells for code in re.findall("`(.*?)`", cell)}


class Report:
    def __init__(self, exit_code, output):
        document = json.loads(output)
        self.exit_code, self.findings = exit_code, document["findings"]
        self.probes = {each["peer"]: each for each in document["probes"]}
        assert exit_code == bool(self.codes("fail")), output
        assert {each["code"] for each in self.findings} <= documented_codes()
        assert all(each["remedy"] for each in self.findings if each["verdict"] in ("fail", "warn"))

    def codes(self, verdict):
        return list(dict.fromkeys(f["code"] for f in self.findings if f["verdict"] == verdict))

    def said(self, verdict, code):
        """The causes and remedies under this code, once there are known to be some."""
        found = [f for f in self.findings if (f["verdict"], f["code"]) == (verdict, code)]
        assert found, json.dumps([f for f in self.findings if f["verdict"] != "ok"], indent=1)
        return "\n".join(f"{each['cause']}; {each['remedy']}" for each in found)

    def only_failure(self, code):
        assert self.codes("fail") == [code], [f for f in self.findings if f["verdict"] == "fail"]
        return self.said("fail", code)
