"""Text files as editors, shells and spreadsheets save them."""

import io
import json


def decoded(data: bytes, errors: str = "strict") -> str:
    """Return UTF-8, UTF-16 or UTF-32 text, without its byte-order mark and with plain line endings."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
