"""Finding an image's layers in an OCI image layout or an extracted ``docker save`` archive."""

import hashlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pytest_jail.errors import ImageError, SettingError
from pytest_jail.image_names import DIGEST
from pytest_jail.sandbox import json_fields
from pytest_jail.sandbox.json_fields import Fields

INDEXES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_LAYER = r"application/vnd\.(oci\.image\.layer|docker\.image\.rootfs)\.[\w.]*tar([+.](gzip|zstd))?"
_TAG = "org.opencontainers.image.ref.name"
LARGEST_DOCUMENT = 4 << 20
_MOST_INDEXES = 64
#: What each machine runs, by the names that images use. Its own comes first.
_ARCHITECTURES = {"x86_64": ("amd64", "386"), "aarch64": ("arm64", "arm")}


class Layer(NamedTuple):
    path: str
    #: Of the file as it is stored, if the image states one.
    digest: str | None
    #: Of the uncompressed archive.
    diff_id: str


class Image(NamedTuple):
    #: Lowest first.
    layers: list[Layer]
    #: Each as NAME=VALUE.
    env: list[str]


#: Puts a blob in its place in a layout, given its digest, its size and whether it is a manifest or an index.
Fetch = Callable[[str, int, bool], None]


def digest_of(file: io.BufferedReader, algorithm: str = "sha256") -> str:
    state = hashlib.new(algorithm)
    while data := file.read(1 << 18):
        state.update(data)
    file.seek(0)
    return f"{algorithm}:{state.hexdigest()}"


def verify(file: io.BufferedReader, digest: str) -> None:
    if digest_of(file, digest.partition(":")[0]) != digest:
        raise ImageError(f"it is truncated or corrupt: a blob does not match its digest {digest}")


def find_image(directory: str, tag: str | None = None, fetch: Fetch | None = None) -> Image:
    """The one image there that is for this machine and has that tag."""
    store = _Store(directory, fetch)
    try:
        if os.path.lexists(f"{directory}/manifest.json"):
            return store.docker_image(tag)
        return store.oci_image(tag)
    except SettingError as error:
        raise ImageError(f"its index, manifest or configuration is malformed: {error}") from None


def _checked(digest: str) -> str:
    if not re.fullmatch(DIGEST, digest):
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


def _diff_ids(configuration: Fields, count: int) -> list[str]:
    system, architecture = configuration.text("os"), configuration.text("architecture")
    if system != "linux" or architecture not in _architectures():
        built_for = f"{system}/{architecture}"
        raise ImageError(f"it is for {built_for!r}, and this machine is linux/{_architectures()[0]}")
    rootfs = configuration.section("rootfs", required=True)
    if (kind := rootfs.text("type")) != "layers":
        raise ImageError(f"its rootfs has the unknown type {kind!r}")
    diff_ids = rootfs.items("diff_ids", str)
    if len(diff_ids) != count:
        raise ImageError(f"its manifest has {count} layers, and its configuration {len(diff_ids)}")
    return [*map(_checked, diff_ids)]


def _variables(configuration: Fields) -> list[str]:
    return [it for it in configuration.section("config").items("Env", str) if it.find("=") > 0]


class _Store:
    def __init__(self, directory: str, fetch: Fetch | None) -> None:
        self._fetch = fetch
        self._directory = os.path.realpath(directory)
        self._indexes = 0

    def docker_image(self, tag: str | None) -> Image:
        listed = Fields({"images": self._load("manifest.json")}).sections("images")
        image = Fields(_choose([(it.items("RepoTags", str), it.fields) for it in listed], tag))
        named = re.fullmatch(r"(?:.*[/:])?([0-9a-f]{64})(?:\.json)?", image.text("Config"))
        configuration = Fields(self._load(image.text("Config"), f"sha256:{named[1]}" if named else None))
        names = image.items("Layers", str)
        diff_ids = _diff_ids(configuration, len(names))
        layers = [Layer(self._find(name), None, it) for name, it in zip(names, diff_ids, strict=True)]
        return Image(layers, _variables(configuration))

    def oci_image(self, tag: str | None) -> Image:
        if not (version := Fields(self._load("oci-layout")).text("imageLayoutVersion")).startswith("1."):
            raise ImageError(f"its layout has the version {version!r}, and only 1 is known")
        images = [
            ([name] if (name := entry.section("annotations").get(_TAG, str)) else [], found)
            for entry in Fields(self._load("index.json")).sections("manifests")
            if (found := next(self._manifests(entry), None))
        ]
        digest = _choose([(names, it.text("digest")) for names, it in images], tag)
        manifest = self._load_blob(next(it for _, it in images if it.text("digest") == digest))
        listed = manifest.sections("layers")
        for kind in (it.text("mediaType") for it in listed):
            if not re.fullmatch(_LAYER, kind):
                raise ImageError(f"a layer has the unsupported media type {kind!r}")
        configuration = self._load_blob(manifest.section("config"), is_manifest=False)
        diff_ids = _diff_ids(configuration, len(listed))
        return Image([*map(self._layer, listed, diff_ids, strict=True)], _variables(configuration))

    def _layer(self, descriptor: Fields, diff_id: str) -> Layer:
        digest, wanted = descriptor.text("digest"), descriptor.get("size", int)
        path = self._find(self._blob(descriptor, sys.maxsize, is_manifest=False))
        if (size := os.path.getsize(path)) != wanted:
            raise ImageError(f"it is truncated or corrupt: {digest} has {size} bytes, not {wanted!r}")
        return Layer(path, digest, diff_id)

    def _manifests(self, descriptor: Fields) -> Iterator[Fields]:
        """The descriptors of the manifests for this machine. The specification says to take the first."""
        platform, kind = descriptor.section("platform"), descriptor.text("mediaType")
        if platform.fields and (platform.text("os"), platform.text("architecture")) != (
            "linux",
            _architectures()[0],
        ):
            return
        if kind in MANIFESTS and not descriptor.get("artifactType", str):
            yield descriptor
        elif kind in INDEXES:
            self._indexes += 1
            if self._indexes > _MOST_INDEXES:
                raise ImageError(f"it has more than {_MOST_INDEXES} nested indexes")
            for entry in self._load_blob(descriptor).sections("manifests"):
                yield from self._manifests(entry)

    def _blob(self, descriptor: Fields, largest: int, *, is_manifest: bool) -> str:
        digest = _checked(descriptor.text("digest"))
        if self._fetch:
            self._fetch(digest, descriptor.number("size", largest), is_manifest)
        return "blobs/" + digest.replace(":", "/")

    def _find(self, name: str) -> str:
        path = os.path.join(self._directory, name)
        if "\0" in name or not os.path.isfile(path):
            raise ImageError(f"it is incomplete: the file {name!r} is missing")
        if not os.path.realpath(path).startswith(self._directory + "/"):
            raise ImageError(f"{name!r} leads outside the image")
        return path

    def _load_blob(self, descriptor: Fields, *, is_manifest: bool = True) -> Fields:
        name = self._blob(descriptor, LARGEST_DOCUMENT, is_manifest=is_manifest)
        return Fields(self._load(name, descriptor.text("digest")))

    def _load(self, name: str, digest: str | None = None) -> Any:
        path = self._find(name)
        if os.path.getsize(path) > LARGEST_DOCUMENT:
            raise ImageError(f"{name!r} is larger than {LARGEST_DOCUMENT >> 20} MiB")
        with open(path, "rb") as file:
            if digest:
                verify(file, digest)
            try:
                return json_fields.load(file.read(), LARGEST_DOCUMENT)
            except SettingError as error:
                raise ImageError(f"{name!r}: {error}") from None
