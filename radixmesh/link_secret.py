"""What --link-secret gives a link: a proof that begins each call, and the keys of --link-tls."""

import datetime
import hashlib
import hmac
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

import grpc

HEADER = "radixmesh-link-bin"
TLS_NAME = "link.radixmesh.invalid"
"""Every service's. The secret tells who belongs, since addresses come and go."""

_CURVE_BITS = 255
"""Any number of so many bits, but 0, is a key of P-256."""


@cache
def _derive(secret: str) -> tuple[bytes, bytes, bytes]:
    """The proof and two keys, of which none tells another. Each guess of the secret is slow."""
    stem = hashlib.scrypt(secret.encode(), salt=b"radixmesh link 1", n=1 << 14, r=8, p=1)
    proof, authority, own = (hmac.digest(stem, use, "sha256") for use in (b"proof", b"ca", b"own"))
    return proof, authority, own


def prove_on(channel: grpc.aio.Channel, secret: str) -> None:
    """Not by an interceptor, which would pass each frame through a queue and a generator."""
    proof = HEADER, _derive(secret)[0]

    def begin(method: Any, *request: Any, metadata: Any = None, **options: Any) -> Any:
        return method(*request, metadata=(*(metadata or ()), proof), **options)

    def describe(kind: Any, *path: Any, **codecs: Any) -> Any:
        return partial(begin, kind(*path, **codecs))

    for name in "unary_unary", "unary_stream", "stream_unary", "stream_stream":
        setattr(channel, name, partial(describe, getattr(channel, name)))


class ProofCheck(grpc.aio.ServerInterceptor):
    """Runs once for a call, before any of its messages is read."""

    def __init__(self, secret: str) -> None:
        self._proof = _derive(secret)[0]

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(HEADER, b"")
        if hmac.compare_digest(given, self._proof):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: Any) -> None:
    message = "the link was refused: give every service the same --link-secret"
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, message)


def channel_credentials(secret: str) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(*_identity(secret))


def server_credentials(secret: str) -> grpc.ServerCredentials:
    authority, key, certificate = _identity(secret)
    return grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)


@cache
def _identity(secret: str) -> tuple[bytes, bytes, bytes]:
    """In PEM: an authority that all holders of the secret share, and a key with its certificate."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    signer, own = (
        ec.derive_private_key(int.from_bytes(seed) % (1 << _CURVE_BITS) + 1, ec.SECP256R1())
        for seed in _derive(secret)[1:]
    )
    issuer = x509.Name.from_rfc4514_string("CN=Radixmesh links")

    def certify(name: x509.Name, key: ec.EllipticCurvePrivateKey, use: x509.ExtensionType) -> bytes:
        # It lasts as long as the secret does, whatever the machines' clocks say.
        span = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
        draft = x509.CertificateBuilder(issuer, name, key.public_key(), 1 + (key is own), *span)
        signed = draft.add_extension(use, critical=True).sign(signer, hashes.SHA256())
        return signed.public_bytes(serialization.Encoding.PEM)

    service = x509.Name.from_rfc4514_string(f"CN={TLS_NAME}")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return (
        certify(issuer, signer, x509.BasicConstraints(ca=True, path_length=0)),
        own.private_bytes(*form, serialization.NoEncryption()),
        certify(service, own, x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)])),
    )
