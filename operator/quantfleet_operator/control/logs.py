"""The operator's log: one JSON object a line in a cluster, plain lines in a terminal."""

import json
import logging

from quantfleet_operator.kube.clock import timestamp_of


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp_of(record.created, "milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        return f"{timestamp_of(record.created)} {record.levelname.lower()} {record.message}{fields}"


def configure(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    # kopf calls each retry an error. The watches have already said what failed, at a fitting level.
    handler.addFilter(lambda line: not (line.name.startswith("kopf.") and "will retry" in str(line.msg)))
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("quantfleet_operator").setLevel(level.upper())
    # Below this, kopf writes a line for each event.
    logging.getLogger("kopf").setLevel(max(logging.WARNING, logging.getLogger().level))
