"""One HTTP request, through any proxy, on a connection that a cancellation cuts."""

import base64
import contextlib
import functools
import http.client
import ipaddress
import os
import socket
import ssl
import urllib.request
from collections.abc import Iterator
from urllib.parse import SplitResult, quote, unquote, urlsplit

from jobtape._base.errors import describe
from jobtape._inputs.cancel import Cancellation
from jobtape._inputs.errors import NETWORK, PERMISSION_DENIED, StagingFailed, TransientError

_CONNECT_S = 10.0
_SILENCE_S = 30.0
_METADATA_NETWORKS = tuple(map(ipaddress.ip_network, ("169.254.0.0/16", "fd00:ec2::/32", "100.100.100.200/32")))
_LEFT_AS_TYPED = "%/:=&?~+!$,;'@()*[]"


class Client:
    def __init__(self, cancellation: Cancellation, may_ask_metadata: bool) -> None:
        self._cancellation = cancellation
        self._may_ask_metadata = may_ask_metadata

    @contextlib.contextmanager
    def request(self, method: str, url: SplitResult, headers: dict[str, str]) -> Iterator[http.client.HTTPResponse]:
        """Errors in reading the response within the block are translated too."""
        proxy = _proxy_for(url)
        peer = f"the proxy {proxy.hostname}" if proxy else url.hostname
        try:
            with contextlib.ExitStack() as stack:
                yield self._send(method, url, headers, proxy, stack)
        except (OSError, http.client.HTTPException, ValueError) as error:
            self._cancellation.check()
            raise _failure(f"{peer}", error) from None

    def _send(
        self,
        method: str,
        url: SplitResult,
        headers: dict[str, str],
        proxy: SplitResult | None,
        stack: contextlib.ExitStack,
    ) -> http.client.HTTPResponse:
        is_secure = url.scheme == "https"
        name, port = str(url.hostname).encode("idna").decode(), url.port or (443 if is_secure else 80)
        self._refuse_metadata(name)
        target = quote(url.path or "/", _LEFT_AS_TYPED) + (f"?{quote(url.query, _LEFT_AS_TYPED)}" if url.query else "")
        headers = headers | {"User-Agent": "jobtape", "Accept": "*/*", "Connection": "close"}
        address = (str(proxy.hostname), proxy.port or 80) if proxy else (name, port)
        connection = (
            http.client.HTTPSConnection(*address, context=_tls(*map(os.getenv, ("SSL_CERT_FILE", "SSL_CERT_DIR"))))
            if is_secure
            else http.client.HTTPConnection(*address)
        )
        stack.callback(connection.close)
        # The hook that http.client has for making its socket. Ours can be cut while it connects or shakes hands.
        vars(connection)["_create_connection"] = lambda *_: self._connect(address, stack, is_proxy=bool(proxy))
        if proxy and is_secure:
            connection.set_tunnel(name, port, basic_login(proxy, "Proxy-Authorization"))
        elif proxy:
            headers |= basic_login(proxy, "Proxy-Authorization")
            target = f"http://{url.netloc.rpartition('@')[2].encode('idna').decode()}{target}"
        connection.request(method, target, headers=headers)
        return stack.enter_context(connection.getresponse())

    def _connect(self, address: tuple[str, int], stack: contextlib.ExitStack, is_proxy: bool) -> socket.socket:
        failure = OSError("it has no address")
        for family, kind, protocol, _, place in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
            if not is_proxy:
                self._refuse_metadata(str(place[0]))
            try:
                # TLS takes over the socket that it is given, so it gets a duplicate.
                ours = stack.enter_context(socket.socket(family, kind, protocol))
                stack.enter_context(self._cancellation.waking(functools.partial(ours.shutdown, socket.SHUT_RDWR)))
                self._cancellation.check()
                ours.settimeout(_CONNECT_S)
                ours.connect(place)
                self._cancellation.check()
                ours.settimeout(_SILENCE_S)
                return ours.dup()
            except OSError as error:
                failure = error
        raise failure

    def _refuse_metadata(self, address: str) -> None:
        if is_metadata_address(address) and not self._may_ask_metadata:
            message = f"{address} is a cloud's metadata address, which only --credentials instance may ask"
            raise StagingFailed(message, PERMISSION_DENIED)


def is_metadata_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return any((getattr(address, "ipv4_mapped", None) or address) in network for network in _METADATA_NETWORKS)


def basic_login(url: SplitResult, header: str) -> dict[str, str]:
    if url.username is None:
        return {}
    login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return {header: f"Basic {base64.b64encode(login.encode()).decode()}"}


def _proxy_for(url: SplitResult) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    named = proxies.get(url.scheme) or proxies.get("all")
    if not named or urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    with contextlib.suppress(ValueError):
        proxy = urlsplit(named if "://" in named else f"http://{named}")
        if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
            return proxy
    raise StagingFailed(f"the proxy for {url.scheme} must be given as http://[USER:PASSWORD@]HOST:PORT", NETWORK)


@functools.cache
def _tls(*_trusted: str | None) -> ssl.SSLContext:
    """Loading the certificates takes longer than a warm hit."""
    return ssl.create_default_context()


def _failure(peer: str, error: Exception) -> StagingFailed:
    """Nothing that the server sent is quoted, since it may repeat the URL."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return StagingFailed(f"its certificate is not trusted: {error.verify_message}; see SSL_CERT_FILE", NETWORK)
    if isinstance(error, socket.gaierror) and error.errno != socket.EAI_AGAIN:
        return StagingFailed(f"{peer}: {describe(error)}", NETWORK)
    if (text := str(error)).startswith("Tunnel connection failed: "):
        status = text.split()[3]
        if status.startswith("4"):
            return StagingFailed(f"{peer} answered {status}", PERMISSION_DENIED)
        return TransientError(f"{peer} answered {status}")
    if isinstance(error, TimeoutError):
        return TransientError(f"{peer}: no answer in time")
    return TransientError(
        f"{peer}: {describe(error) if isinstance(error, OSError) else 'its answer was garbled or cut short'}"
    )
