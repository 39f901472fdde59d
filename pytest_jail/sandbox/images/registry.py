"""Requests to a registry, by the OCI distribution specification: authentication, redirects and retries."""

import contextlib
import ipaddress
import itertools
import json
import re
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator
from urllib.parse import unquote, urlencode, urljoin

import urllib3
from urllib3 import BaseHTTPResponse as Response
from urllib3.exceptions import HTTPError
from urllib3.util import Url, parse_url

from pytest_jail.errors import ImageError
from pytest_jail.image_names import DOCKER_HUB, ImageName
from pytest_jail.sandbox.images.credentials import TOKEN_USER, config_file, credentials_for

_HUB_HOST = "registry-1.docker.io"
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_TRIES, _FIRST_PAUSE, _LONGEST_PAUSE = 4, 0.5, 120
_MOST_REDIRECTS, _LARGEST_ANSWER = 10, 1 << 20
_TIMEOUT = urllib3.Timeout(connect=15, read=60)
_PARAMETER = re.compile(r'(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))')


class Passing(Exception):
    """A failure that another try may not meet. ``pause`` is how long the server asks us to wait."""

    def __init__(self, text: str, pause: float = 0) -> None:
        super().__init__(text)
        self.pause = pause


def with_retries[T](attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
    """A try that gets further than any before it does not count."""
    failures = furthest = 0
    while True:
        try:
            return attempt()
        except (Passing, HTTPError) as error:
            if _is_caused_by(error, ssl.SSLCertVerificationError):
                raise ImageError(f"{error}; to trust a private authority, set SSL_CERT_FILE") from None
            failures, furthest = 1 if progress() > furthest else failures + 1, max(furthest, progress())
            pause = max(getattr(error, "pause", 0), _FIRST_PAUSE * 2 ** (failures - 1))
            if pause > _LONGEST_PAUSE:
                raise ImageError(f"{error}; it asks to wait for {pause:.0f} s") from None
            if failures == _TRIES:
                raise ImageError(f"{_TRIES} tries failed, the last with: {error}") from None
        time.sleep(pause)


def _is_caused_by(error: Exception, kind: type[Exception]) -> bool:
    return any(isinstance(it, kind) for it in (*error.args, error.__cause__, error.__context__))


def _is_loopback(url: Url) -> bool:
    try:
        return url.host == "localhost" or ipaddress.ip_address(str(url.host).strip("[]")).is_loopback
    except ValueError:
        return False


def _origin(url: Url) -> tuple[object, ...]:
    return url.scheme, url.host, url.port or {"http": 80, "https": 443}.get(url.scheme or "")


class Registry(contextlib.ExitStack):
    """One repository of a registry. Its methods make one try each: see ``with_retries``."""

    def __init__(self, name: ImageName) -> None:
        super().__init__()
        self._name = name
        self._address = parse_url(f"https://{_HUB_HOST if name.registry == DOCKER_HUB else name.registry}")
        self._is_local = self._may_be_plain = _is_loopback(self._address)
        self._authorization: str | None = None
        self._has_credentials = False
        self._pools: dict[str | None, urllib3.PoolManager] = {}

    @contextlib.contextmanager
    def get(self, path: str, headers: dict[str, str]) -> Iterator[Response]:
        """A successful answer for a path below the repository, with its body unread."""
        response, url = self._ask(path, headers)
        # Only the registry itself may ask who we are, and a token can expire at any time.
        if response.status == 401 and _origin(url) == _origin(self._address):
            response.close()
            self._authenticate(response.headers.getlist("WWW-Authenticate"))
            response, url = self._ask(path, headers)
        try:
            self._check(response)
            yield response
        finally:
            response.close()

    def _ask(self, path: str, headers: dict[str, str]) -> tuple[Response, Url]:
        url = self._address._replace(path=f"/v2/{self._name.repository}/{path}")
        try:
            answered = self._follow(url, headers, self._authorization)
        except HTTPError as error:
            if not self._may_be_plain or _is_caused_by(error, ssl.SSLCertVerificationError):
                raise
            if not _is_caused_by(error, ssl.SSLError) and self._address.port:
                raise
            self._address, self._may_be_plain = self._address._replace(scheme="http"), False
            return self._ask(path, headers)
        self._may_be_plain = False
        return answered

    def _follow(
        self, url: Url, headers: dict[str, str], authorization: str | None, form: str | None = None
    ) -> tuple[Response, Url]:
        """The last answer and its address. Credentials go to the first address's origin alone."""
        first = _origin(url)
        for _ in range(_MOST_REDIRECTS):
            if url.scheme != "https" and not (url.scheme == "http" and self._is_local and _is_loopback(url)):
                place = f"{url.scheme}://{url.netloc}"
                raise ImageError(f"the registry sends us to {place!r}, and plain HTTP is for loopback only")
            sent = {"User-Agent": "pytest-jail", **headers}
            if authorization and _origin(url) == first:
                sent["Authorization"] = authorization
            response = self._pool(url).urlopen(
                "POST" if form else "GET",
                url.url,
                redirect=False,
                body=form,
                headers=sent,
                preload_content=False,
                decode_content=False,
            )
            if form or not (location := response.get_redirect_location()):
                return response, url
            response.close()
            url = _parse(location, url.url)
        raise ImageError(f"the registry redirects more than {_MOST_REDIRECTS} times")

    def _pool(self, url: Url) -> urllib3.PoolManager:
        is_direct = _is_loopback(url) or urllib.request.proxy_bypass(str(url.netloc))
        proxy = None if is_direct else urllib.request.getproxies().get("https")
        if proxy not in self._pools:
            if proxy:
                address = _parse(proxy if "://" in proxy else f"http://{proxy}")
                login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
                pool: urllib3.PoolManager = urllib3.ProxyManager(
                    address.url, proxy_headers=login, retries=False, timeout=_TIMEOUT
                )
            else:
                pool = urllib3.PoolManager(retries=False, timeout=_TIMEOUT)
            self._pools[proxy] = self.enter_context(pool)
        return self._pools[proxy]

    def _authenticate(self, challenges: list[str]) -> None:
        credentials = credentials_for(self._name.registry)
        self._has_credentials = bool(credentials)
        basic = credentials.basic() if credentials else None
        bearer = re.search(r"(?i)(?:^|,)\s*bearer\s+(.*)", ", ".join(challenges))
        if not bearer:
            self._authorization = basic
            return
        said = {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(bearer[1])[::-1]}
        realm = _parse(said.get("realm", ""))
        query = {"scope": said.get("scope") or f"repository:{self._name.repository}:pull"}
        query |= {"service": said["service"]} if "service" in said else {}
        if credentials and credentials.user == TOKEN_USER:
            query |= {"grant_type": "refresh_token", "refresh_token": credentials.secret}
            kind = {"Content-Type": "application/x-www-form-urlencoded"}
            response, _ = self._follow(realm, kind, None, urlencode(query | {"client_id": "pytest-jail"}))
        else:
            joined = "&".join(filter(None, (realm.query, urlencode(query))))
            response, _ = self._follow(realm._replace(query=joined), {}, basic)
        with contextlib.closing(response):
            self._check(response)
            answer = _document(response)
        token = answer.get("token") or answer.get("access_token")
        if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
            raise ImageError(f"its token service at {realm.host!r} gave no token")
        self._authorization = f"Bearer {token}"

    def _check(self, response: Response) -> None:
        if (status := response.status) in (200, 206):
            return
        errors = _document(response).get("errors")
        listed = itertools.islice(errors if isinstance(errors, list) else (), 3)
        details = "; ".join(str(it.get("message") or it.get("code")) for it in listed if isinstance(it, dict))
        text = f"the registry answered {status}" + (f" ({details[:300]!r})" if details else "")
        if status in _PASSING_STATUSES:
            pause = None
            with contextlib.suppress(HTTPError):
                pause = urllib3.Retry().get_retry_after(response)
            raise Passing(text, pause or 0)
        if status in (401, 403):
            stored = "its credentials" if self._has_credentials else "no credentials for it"
            raise ImageError(
                f"{text}, and {config_file()} has {stored}. Either there is no such image, or it is "
                f"private. Fix: check the name, or run `docker login {self._name.registry}`."
            )
        raise ImageError(f"{text}; check the image's name and tag" if status == 404 else text)


def _parse(address: str, base: str = "") -> Url:
    try:
        return parse_url(urljoin(base, address))
    except ValueError:
        raise ImageError("a redirect, token service or proxy has a malformed address") from None


def _document(response: Response) -> dict[str, object]:
    try:
        found = json.loads(response.read(_LARGEST_ANSWER))
    except ValueError, RecursionError:
        return {}
    return found if isinstance(found, dict) else {}
