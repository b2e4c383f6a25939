"""The admin token: made at first start, and kept in a file that only its owner can read."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from loopstop.config import Config, ConfigError
from loopstop.config.urls import ROOT

SHORTEST = 16  # characters, for a token that the operator supplies


def admin_token(config: Config) -> str:
    """Creates the token if there is none. Raises `ConfigError`.

    The file is read each time, so that deleting it revokes the token at once.
    """
    file = config.dashboard.token_file
    try:
        if not file.exists():
            _create(file)
        if file.stat().st_mode & 0o077:
            with suppress(OSError):  # a mounted secret is read-only
                file.chmod(0o600)
    except OSError as error:
        raise _unusable(file, error) from None
    return read_admin_token(file)


def read_admin_token(file: Path) -> str:
    """Only reads the file. Raises `ConfigError` if that holds no valid token."""
    try:
        token = file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise _unusable(file, error) from None
    if len(token) < SHORTEST:
        raise ConfigError(f"{file}: an admin token needs {SHORTEST} characters or more; delete the file for a new one")
    return token


def admin_link(config: Config, origin: str) -> str:
    """A link that signs a browser in. It holds the token, so it must never be logged."""
    return f"{origin}{ROOT}/sign-in?{urlencode({'token': admin_token(config)})}"


def _unusable(file: Path, error: OSError | UnicodeDecodeError) -> ConfigError:
    cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
    return ConfigError(f"{file}: cannot keep the admin token there: {cause}; see dashboard.token_file")


def _create(file: Path) -> None:
    """Workers race to create it. A hard link is atomic and never overwrites, so all of them get the first token."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:  # for its owner alone
        print(secrets.token_urlsafe(32), file=draft, flush=True)
        with suppress(FileExistsError):
            os.link(draft.name, file)
