"""flanneld's log: lines or JSON, on standard error or in a file that rotates."""

import json
import logging
import logging.handlers
import os
from datetime import UTC, datetime

from cni import files
from flannel.errors import SetupError

_LOG_BYTES, _OLD_LOGS = 10 * 2**20, 4


class _Line(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Messages quote other programs and other nodes, and must stay one line each.
        message = " ".join(record.message.splitlines())
        return f"{self.formatTime(record)} {record.levelname} {message}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": at, "level": record.levelname.lower(), "msg": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class RotatingFile(logging.handlers.RotatingFileHandler):
    def doRollover(self) -> None:
        """Windows cannot rename a file that a reader has open. Then the log grows for now."""
        if self.stream:
            self.stream.close()
        aside = f"{self.baseFilename}.0"
        try:
            os.replace(self.baseFilename, aside)
            os.replace(aside, self.baseFilename)
            super().doRollover()
        except OSError:
            self.stream = self._open()


def start(path: str | None, log_format: str) -> None:
    handler: logging.Handler = logging.StreamHandler()
    try:
        if path:
            files.make_directories(os.path.dirname(path))
            handler = RotatingFile(
                path, maxBytes=_LOG_BYTES, backupCount=_OLD_LOGS, encoding="utf-8"
            )
    except OSError as error:
        raise SetupError(f"cannot write the log {path}: {error.strerror}") from error
    handler.setFormatter(_Json() if log_format == "json" else _Line())
    logging.basicConfig(handlers=[handler])
    for package in ("cni", "flannel"):
        logging.getLogger(package).setLevel(logging.INFO)
