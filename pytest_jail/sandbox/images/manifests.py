"""Finding an image's layers in an OCI image layout or an extracted ``docker save`` archive."""

import hashlib
import io
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_jail.errors import ImageError, SettingError
from pytest_jail.sandbox import json_fields
from pytest_jail.sandbox.json_fields import Fields

_INDEXES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_LAYER = r"application/vnd\.(oci\.image\.layer|docker\.image\.rootfs)\.[\w.]*tar([+.](gzip|zstd))?"
_DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_TAG = "org.opencontainers.image.ref.name"
_LARGEST_DOCUMENT = 4 << 20
_MOST_INDEXES = 64
#: What each machine runs, by the names that images use. Its own comes first.
_ARCHITECTURES = {"x86_64": ("amd64", "386"), "aarch64": ("arm64", "arm")}


class Layer(NamedTuple):
    path: str
    #: Of the file as it is stored, if the image states one.
    digest: str | None
    #: Of the uncompressed archive.
    diff_id: str


def digest_of(file: io.BufferedReader, algorithm: str = "sha256") -> str:
    state = hashlib.new(algorithm)
    while data := file.read(1 << 18):
        state.update(data)
    file.seek(0)
    return f"{algorithm}:{state.hexdigest()}"


def verify(file: io.BufferedReader, digest: str) -> None:
    if digest_of(file, digest.partition(":")[0]) != digest:
        raise ImageError(f"it is truncated or corrupt: a blob does not match its digest {digest}")


def find_layers(directory: str, tag: str | None = None) -> list[Layer]:
    """The layers of the one image there that is for this machine and has that tag, lowest first."""
    store = _Store(directory)
    try:
        if os.path.lexists(f"{directory}/manifest.json"):
            return store.docker_layers(tag)
        return store.oci_layers(tag)
    except SettingError as error:
        raise ImageError(f"its index, manifest or configuration is malformed: {error}") from None


def _checked(digest: str) -> str:
    if not re.fullmatch(_DIGEST, digest):
        raise ImageError(f"{digest!r} is not a sha256 or sha512 digest")
    return digest


def _architectures() -> tuple[str, ...]:
    machine = os.uname().machine
    return _ARCHITECTURES.get(machine, (machine,))


def _choose(images: list[tuple[list[str], Any]], tag: str | None) -> Any:
    """Pick from images, each with its tags."""
    tags = ", ".join(repr(name) for names, _ in images for name in names) or "none"
    chosen = [image for names, image in images if tag is None or tag in names]
    if not chosen:
        wanted = f"tagged {tag!r} (its tags: {tags})" if tag else f"for linux/{_architectures()[0]}"
        raise ImageError(f"it has no image {wanted}")
    if any(image != chosen[0] for image in chosen):
        raise ImageError(
            f"it holds several images (its tags: {tags}); unpack one with `pytest-jail rootfs IMAGE:TAG DIR`"
        )
    return chosen[0]


class _Store:
    def __init__(self, directory: str) -> None:
        self._directory = os.path.realpath(directory)
        self._indexes = 0

    def docker_layers(self, tag: str | None) -> list[Layer]:
        listed = Fields({"images": self._load("manifest.json")}).sections("images")
        image = Fields(_choose([(it.items("RepoTags", str), it.fields) for it in listed], tag))
        named = re.fullmatch(r"(?:.*[/:])?([0-9a-f]{64})(?:\.json)?", image.text("Config"))
        configuration = Fields(self._load(image.text("Config"), f"sha256:{named[1]}" if named else None))
        return self._pair([(self._find(name), None) for name in image.items("Layers", str)], configuration)

    def oci_layers(self, tag: str | None) -> list[Layer]:
        if not (version := Fields(self._load("oci-layout")).text("imageLayoutVersion")).startswith("1."):
            raise ImageError(f"its layout has the version {version!r}, and only 1 is known")
        images = [
            ([name] if (name := entry.section("annotations").get(_TAG, str)) else [], digest)
            for entry in Fields(self._load("index.json")).sections("manifests")
            if (digest := next(self._manifests(entry), None))
        ]
        manifest = self._load_blob(_choose(images, tag))
        blobs: list[tuple[str, str | None]] = []
        for layer in manifest.sections("layers"):
            kind, digest, wanted = layer.text("mediaType"), layer.text("digest"), layer.get("size", int)
            if not re.fullmatch(_LAYER, kind):
                raise ImageError(f"a layer has the unsupported media type {kind!r}")
            path = self._find(self._blob(digest))
            if (size := os.path.getsize(path)) != wanted:
                raise ImageError(f"it is truncated or corrupt: {digest} has {size} bytes, not {wanted!r}")
            blobs.append((path, digest))
        return self._pair(blobs, self._load_blob(manifest.section("config").text("digest")))

    def _manifests(self, descriptor: Fields) -> Iterator[str]:
        """The digests of the manifests for this machine. The specification says to take the first."""
        platform, kind = descriptor.section("platform"), descriptor.text("mediaType")
        if platform.fields and (platform.text("os"), platform.text("architecture")) != (
            "linux",
            _architectures()[0],
        ):
            return
        if kind in _MANIFESTS and not descriptor.get("artifactType", str):
            yield descriptor.text("digest")
        elif kind in _INDEXES:
            self._indexes += 1
            if self._indexes > _MOST_INDEXES:
                raise ImageError(f"it has more than {_MOST_INDEXES} nested indexes")
            for entry in self._load_blob(descriptor.text("digest")).sections("manifests"):
                yield from self._manifests(entry)

    def _pair(self, blobs: list[tuple[str, str | None]], configuration: Fields) -> list[Layer]:
        system, architecture = configuration.text("os"), configuration.text("architecture")
        if system != "linux" or architecture not in _architectures():
            built_for = f"{system}/{architecture}"
            raise ImageError(f"it is for {built_for!r}, and this machine is linux/{_architectures()[0]}")
        rootfs = configuration.section("rootfs", required=True)
        if (kind := rootfs.text("type")) != "layers":
            raise ImageError(f"its rootfs has the unknown type {kind!r}")
        diff_ids = rootfs.items("diff_ids", str)
        if len(diff_ids) != len(blobs):
            raise ImageError(f"its manifest has {len(blobs)} layers, and its configuration {len(diff_ids)}")
        return [Layer(*blob, _checked(diff_id)) for blob, diff_id in zip(blobs, diff_ids, strict=True)]

    def _blob(self, digest: str) -> str:
        return "blobs/" + _checked(digest).replace(":", "/")

    def _find(self, name: str) -> str:
        path = os.path.join(self._directory, name)
        if "\0" in name or not os.path.isfile(path):
            raise ImageError(f"it is incomplete: the file {name!r} is missing")
        if not os.path.realpath(path).startswith(self._directory + "/"):
            raise ImageError(f"{name!r} leads outside the image")
        return path

    def _load_blob(self, digest: str) -> Fields:
        return Fields(self._load(self._blob(digest), digest))

    def _load(self, name: str, digest: str | None = None) -> Any:
        path = self._find(name)
        if os.path.getsize(path) > _LARGEST_DOCUMENT:
            raise ImageError(f"{name!r} is larger than {_LARGEST_DOCUMENT >> 20} MiB")
        with open(path, "rb") as file:
            if digest:
                verify(file, digest)
            try:
                return json_fields.load(file.read(), _LARGEST_DOCUMENT)
            except SettingError as error:
                raise ImageError(f"{name!r}: {error}") from None
