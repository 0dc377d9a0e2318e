"""Keeping passwords and keys out of the files that describe a run, since people share those.

No key of ours holds a secret. But a user's own algorithm, a server's options or a URL may, and a
library may print one from the environment.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from nemo_like.config import Config
from nemo_like.config.fields import as_tree

_SECRET_VARIABLE = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
# Among settings, "token" alone is a tokenizer's, and "key" alone a column's.
_SECRET_SETTING = re.compile(
    r"(^|[_-])((api|access|secret)[_-]?key|(api|access|auth|hf|hub)[_-]token|secret|password)$",
    re.IGNORECASE,
)
# `user:password@` in any URL, and `token@` in one of the web.
_URL_PASSWORD = r"(?:(?<=://)[^/\s:@]*:|(?<=http://)|(?<=https://))[^/\s@]+(?=@)"
_SHORTEST_SECRET = 8  # A shorter value, such as "unused", would match ordinary text.


def secret_variables() -> dict[str, str]:
    """The environment's secrets, by name."""
    secrets = {}
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            secrets[name] = value
    return secrets


def is_secret(name: str, text: str) -> bool:
    """Whether the setting with this last name and this value must be left out."""
    return bool((text and _SECRET_SETTING.search(name)) or re.search(_URL_PASSWORD, text))


def secrets_pattern(config: Config) -> str:
    """A regular expression that finds the job's secrets in any text."""
    secrets = list(secret_variables().values())
    patterns = []
    for name, secret in _secret_settings("", as_tree(config)):
        if len(secret) >= _SHORTEST_SECRET:
            secrets.append(secret)
        else:  # It is hidden only after its name, as in the command line.
            patterns.append(rf"{re.escape(name)}\W+{re.escape(secret)}")
    for secret in secrets:  # The log is filtered line by line, and a private key has several.
        lines = [line for line in secret.splitlines() if len(line) >= _SHORTEST_SECRET]
        patterns += map(re.escape, {secret, *lines})
    return "|".join([*sorted(patterns, key=len, reverse=True), _URL_PASSWORD])


def without_secrets(value: Any, config: Config, key: str = "") -> Any:
    """Text, or the value of the setting `key`, or a tree of settings, with *** for each secret."""
    pattern = secrets_pattern(config)

    def hide(name: str, item: Any) -> Any:
        if isinstance(item, dict):
            return {inner: hide(str(inner), item[inner]) for inner in item}
        if isinstance(item, list):
            return [hide(name, entry) for entry in item]
        if not (isinstance(item, str) and item):
            return item
        return "***" if _SECRET_SETTING.search(name) else re.sub(pattern, "***", item)

    return hide(key.rpartition(".")[2], value)


def holds_secret(key: str, value: Any, config: Config) -> bool:
    return without_secrets(value, config, key) != value


def _secret_settings(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for inner_name, item in value.items():
            yield from _secret_settings(str(inner_name), item)
    elif isinstance(value, list):
        for item in value:
            yield from _secret_settings(name, item)
    elif isinstance(value, str) and value and _SECRET_SETTING.search(name):
        yield name, value
