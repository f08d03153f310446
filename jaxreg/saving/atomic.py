"""Writing a file in one step."""

import errno
import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Write beside the file and then rename, so that a failure leaves the earlier one whole."""
    target = path.resolve()
    temporary = target.parent / f".jaxreg-{secrets.token_hex(8)}.tmp"
    replacing = target.exists()
    # Renaming would replace these, where an ordinary write would not.
    if replacing and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "Not a regular file", str(path))
    if replacing and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    try:
        with temporary.open("xb") as file:
            if replacing:
                shutil.copymode(target, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
