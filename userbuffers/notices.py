"""What the user is told about the choices that were made."""

import functools
import logging

logger = logging.getLogger("userbuffers")


@functools.cache
def say_once(level: int, message: str) -> None:
    logger.log(level, "userbuffers: %s", message)
