"""Reads a user's text, however their editor saved it."""

import codecs
import io
from pathlib import Path

from .errors import UsageError


def _encoding(data: bytes) -> str:
    """Not charset-normalizer, which takes some UTF-16 with no mark for UTF-8."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 not in data:
        return "utf-8-sig"
    # UTF-16 with no mark has zeros as the high bytes of spaces and Latin letters, so nearly all
    # on one side. A stray zero in UTF-8 must not turn the whole text into other characters.
    for encoding in ("utf-16-le", "utf-16-be"):
        decoded = data.decode(encoding, errors="replace")
        if decoded.count(" ") + decoded.count("\n") > (data.count(b" ") + data.count(b"\n")) // 2:
            return encoding
    return "utf-8-sig"


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file, with plain newlines and no byte order mark."""
    not_text = f"{path} is neither UTF-8 nor UTF-16 text"
    try:
        data = path.read_bytes()  # once, since it may be a pipe
        text = io.TextIOWrapper(io.BytesIO(data), _encoding(data)).read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"{not_text}: see byte {error.start}") from None
    if "\0" in text:
        raise UsageError(f"{not_text}: it holds a NUL character")
    return text
