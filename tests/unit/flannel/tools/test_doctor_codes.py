"""docs/troubleshooting.md has a row for every code that the doctor can give, and for no other."""

import re

from tests.support.doctor import documented_codes
from tests.support.tools import ROOT

CODE = r"""(?:Check\(|Finding\(\s*(?:"[a-z ]+"|verdict),|\bcode, \w+ =)\s*"([a-z-]+)\""""


def test_the_table_and_the_codes_agree():
    sources = [*ROOT.glob("flannel/tools/doctor/*.py")]
    sources += [ROOT / f"flannel/tools/config/{name}.py" for name in ("checks", "conf_dir")]
    given = {code for path in sources for code in re.findall(CODE, path.read_text())}
    # The doctor checks no conflist that is another plugin's.
    assert given - {"conflist-foreign"} == documented_codes()
