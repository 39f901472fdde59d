"""What ``docker login`` has stored for a registry: in Docker's config file, or with a helper program."""

import base64
import os
import re
import subprocess
from typing import NamedTuple

from pytest_jail.errors import ImageError, SettingError
from pytest_jail.image_names import DOCKER_HUB
from pytest_jail.sandbox import json_fields
from pytest_jail.sandbox.json_fields import Fields

#: The user name which says that the secret is a refresh token.
TOKEN_USER = "<token>"
_HUB_KEY = "https://index.docker.io/v1/"
_LARGEST_FILE, _HELPER_SECONDS = 4 << 20, 120


class Credentials(NamedTuple):
    user: str
    secret: str

    def basic(self) -> str:
        return "Basic " + base64.b64encode(f"{self.user}:{self.secret}".encode()).decode()


def config_file() -> str:
    return os.path.join(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")


def credentials_for(registry: str) -> Credentials | None:
    try:
        with open(config_file(), "rb") as file:
            config = Fields(json_fields.load(file.read(_LARGEST_FILE + 1).strip() or b"{}", _LARGEST_FILE))
        key = _HUB_KEY if registry == DOCKER_HUB else registry
        helper = config.section("credHelpers").get(key, str) or config.get("credsStore", str)
        return (helper and _ask_helper(helper, key)) or _stored(config.section("auths"), key)
    except FileNotFoundError:
        return None
    except SettingError as error:
        # Past the field's name, the message may quote a secret.
        raise ImageError(f"{config_file()}: {str(error).partition(', not ')[0]}") from None


def _host(key: str) -> str:
    return re.sub(r"^https?://", "", key).partition("/")[0].lower().removeprefix("index.")


def _stored(entries: Fields, key: str) -> Credentials | None:
    for name in entries.fields:
        if _host(name) != _host(key):
            continue
        entry = entries.section(name)
        if token := entry.get("identitytoken", str):
            return Credentials(TOKEN_USER, token)
        if encoded := entry.get("auth", str):
            try:
                return Credentials(*base64.b64decode(encoded).decode().partition(":")[::2])
            except ValueError:
                raise entry.error("auth", "expected USER:PASSWORD in base64") from None
        if user := entry.get("username", str):
            return Credentials(user, entry.text("password"))
    return None


def _ask_helper(name: str, key: str) -> Credentials | None:
    """None if it has none. A config file that was copied from another machine may name a missing helper."""
    command = [f"docker-credential-{os.path.basename(name)}", "get"]
    try:
        done = subprocess.run(command, input=key.encode(), capture_output=True, timeout=_HELPER_SECONDS)
    except FileNotFoundError:
        return None
    except subprocess.TimeoutExpired:
        raise ImageError(f"{command[0]} gave no answer in {_HELPER_SECONDS} s") from None
    if done.returncode:
        return None
    answer = Fields(json_fields.load(done.stdout, _LARGEST_FILE))
    return Credentials(answer.text("Username"), answer.text("Secret"))
