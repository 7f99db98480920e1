"""The service's flags that hold a secret, in a file that only root or Administrators can read."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress

from cni import files, text
from cni.errors import CniError

PATH = files.on_system_drive("/etc/flanneld-secrets/flags.json")


def load(path: str | None) -> dict[str, str]:
    """Values by flag. Raises ValueError, which quotes none of them."""
    if not path:
        return {}
    try:
        document = text.parse_json(text.read(path).encode(), path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except CniError as error:
        raise ValueError(str(error)) from error
    for name, value in document.items():
        if not isinstance(value, str):
            raise ValueError(f"{path}: put the value of {name!r:.100} in quotes")
    return document


def saved(name: str) -> dict[str, str]:
    """That one flag, if the service has it."""
    with suppress(ValueError):
        return {key: value for key, value in load(PATH).items() if key == name}
    return {}


def are_saved(secret: Mapping[str, str]) -> bool:
    return files.read(PATH) == _encoded(secret)


def save(secret: Mapping[str, str]) -> None:
    """With none, the file and its directory are removed."""
    directory, content = os.path.dirname(PATH), _encoded(secret)
    # On Windows the file gets its directory's access list, so only a new directory is trusted.
    if content is None or sys.platform == "win32":
        for path in (PATH, files.draft_of(PATH)):
            files.remove(path)
        with suppress(OSError if content is None else FileNotFoundError):
            os.rmdir(directory)
    if content is not None:
        files.make_directories(directory, 0o700)
        files.replace(PATH, content, 0o600, durable=True)


def _encoded(secret: Mapping[str, str]) -> bytes | None:
    return json.dumps(secret, indent=2, sort_keys=True).encode() if secret else None
