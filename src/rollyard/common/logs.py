"""The log of the server and of the operator: a JSON object on each line of stderr, whichever library wrote it."""

import logging
import sys
from typing import Literal

import structlog
from structlog.processors import JSONRenderer, TimeStamper, add_log_level, format_exc_info
from structlog.typing import Processor

Level = Literal["debug", "info", "warning", "error"]


def log_as_json(level: Level) -> None:
    common: list[Processor] = [add_log_level, TimeStamper(fmt="iso"), format_exc_info]
    structlog.configure(
        processors=[*common, JSONRenderer()],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    foreign: list[Processor] = [structlog.stdlib.add_logger_name, *common]
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(JSONRenderer(), foreign_pre_chain=foreign))
    # Below warnings, libraries write a line for each request, probe and pod event.
    logging.basicConfig(level=logging.ERROR if level == "error" else logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
