"""Tables of names and addresses, which stay the text that they are."""

from collections.abc import Iterable

from tabulate import tabulate

from flannel.cli.terminal import plain


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    cells = [[plain(str(cell or "-")) for cell in row] for row in rows]
    return tabulate(cells, list(headers), tablefmt="plain", disable_numparse=True)
