"""The name of an image in a registry, as in ``docker://python:3.13-alpine``."""

import re
from typing import NamedTuple

SCHEME = "docker://"
DOCKER_HUB = "docker.io"
DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_HOST = r"(?:[A-Za-z0-9](?:[A-Za-z0-9.-]*[A-Za-z0-9])?|\[[0-9A-Fa-f:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REST = rf"({_PART}(?:/{_PART})*)(?::([A-Za-z0-9_][A-Za-z0-9_.-]{{0,127}}))?(?:@({DIGEST}))?"
_LONGEST = 600


class ImageName(NamedTuple):
    registry: str
    repository: str
    #: A tag or a digest.
    reference: str

    @property
    def is_pinned(self) -> bool:
        return ":" in self.reference

    def __str__(self) -> str:
        return f"{SCHEME}{self.registry}/{self.repository}{'@' if self.is_pinned else ':'}{self.reference}"


def is_remote(source: str) -> bool:
    return source.startswith(SCHEME)


def parse_name(source: str) -> ImageName:
    """With Docker's defaults. A digest outranks a tag. Raises ValueError."""
    rest = source.removeprefix(SCHEME)
    registry, slash, below = rest.partition("/")
    if slash and (registry == "localhost" or "." in registry or ":" in registry):
        rest = below
    else:
        registry = DOCKER_HUB
    found = len(source) < _LONGEST and re.fullmatch(_HOST, registry) and re.fullmatch(_REST, rest)
    if not found:
        raise ValueError(f"expected {SCHEME}[HOST/]NAME[:TAG][@sha256:DIGEST], with NAME in lower case")
    repository, tag, digest = found.groups()
    registry = DOCKER_HUB if registry == f"index.{DOCKER_HUB}" else registry.lower()
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return ImageName(registry, repository, digest or tag or "latest")
