import re

from tests.support.calls import reservations
from tests.support.tools import ROOT


def test_the_library_examples_run(sim, client, tmp_path, monkeypatch, capsys):
    sim.add_endpoint("web", sim.add_network("flannel.4096", "Overlay"), "10.244.1.7")
    monkeypatch.setattr("hns.Client", lambda: client)
    monkeypatch.chdir(tmp_path)
    for example in re.findall("```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S):
        exec(example, {})
    assert capsys.readouterr().out == "10.244.1.2/24\nflannel.4096 Overlay\nweb 10.244.1.7\n"
    assert reservations(tmp_path / "networks/cbr0") == {"10.244.1.2": "pod1"}
