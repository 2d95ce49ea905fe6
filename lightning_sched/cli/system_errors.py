"""A folder that cannot be written, or a pipe that is closed, is no reason for a traceback."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_sched.config.errors import ConfigError
from lightning_sched.config.phrases import printable

_NO_PERMISSION = (errno.EACCES, errno.EPERM, errno.EROFS)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FILE_IN_THE_WAY = (errno.ENOTDIR, errno.EEXIST)


@contextmanager
def reporting_system_errors() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`. Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        cause = error if isinstance(error, OSError) else error.__cause__  # logging wraps that of its file
        if not isinstance(cause, OSError) or cause.errno not in (*_NO_PERMISSION, *_NO_ROOM, *_FILE_IN_THE_WAY):
            raise
        raise ConfigError(printable(f"{cause.filename or 'the output cannot be written'}: {cause.strerror}")) from None
