"""Tells a full disk from bad input. Libraries report it in their own words, often with no error number."""

import errno
import os
import re

from quantfleet_api.failures import Cause, Failure

_NUMBERS = (errno.ENOSPC, errno.EDQUOT)
_NUMPYS_WORDS = r"^\d+ requested and \d+ written$"
_WORDS = re.compile("|".join((*map(os.strerror, _NUMBERS), _NUMPYS_WORDS)))
_QUOTING_A_TOOL = (
    Cause.EXPORT_FAILED,
    Cause.CALIBRATION_FAILED,
    Cause.QUANTIZATION_FAILED,
    Cause.COMPILE_FAILED,
)
"""Other failures may quote the user's data."""


def is_full_disk(error: Exception) -> bool:
    if isinstance(error, Failure) and error.cause not in _QUOTING_A_TOOL:
        return False
    return (isinstance(error, OSError) and error.errno in _NUMBERS) or bool(_WORDS.search(str(error)))
