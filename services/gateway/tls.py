"""The certificate of both public ports. New connections get a renewed one with no restart."""

import asyncio
import logging
import ssl
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from radixmesh.errors import StartupError
from radixmesh.settings import Settings

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_MAX_FILE_BYTES = 1 << 20
_PEM = serialization.Encoding.PEM


class Certificate:
    def __init__(self, settings: Settings) -> None:
        self._paths = {
            "--ssl-certfile": Path(settings.ssl_certfile or "").expanduser(),
            "--ssl-keyfile": Path(settings.ssl_keyfile or "").expanduser(),
        }
        self._password = (settings.ssl_keyfile_password or "").encode()
        self._files = self._read()
        self._context, self._configuration = self._load(*self._files)
        self._untold = False
        self.for_http = self._context
        self.for_http.sni_callback = self._choose
        self.for_grpc = grpc.dynamic_ssl_server_credentials(self._configuration, self._renewal)

    async def watch(self) -> None:
        """Follow changes of the files, until cancelled."""
        complaint = ""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                if (files := await asyncio.to_thread(self._read)) != self._files:
                    self._files = files
                    self._context, self._configuration = await asyncio.to_thread(self._load, *files)
                    self._untold, complaint = True, ""
                    log.info("read the certificate again")
            except StartupError as error:
                if complaint != (complaint := str(error)):
                    log.error("keeping the certificate from before: %s", error)

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._context

    def _renewal(self) -> Any:
        """gRPC asks at each connection, and None means that nothing has changed."""
        untold, self._untold = self._untold, False
        return self._configuration if untold else None

    def _read(self) -> list[bytes]:
        files = []
        for flag, path in self._paths.items():
            try:
                with path.open("rb") as file:
                    files.append(file.read(_MAX_FILE_BYTES))
            except OSError as error:
                raise StartupError(f"cannot read {flag} {path}: {error.strerror}") from None
        return files

    def _load(
        self, chain_file: bytes, key_file: bytes
    ) -> tuple[ssl.SSLContext, grpc.ServerCertificateConfiguration]:
        try:
            chain = x509.load_pem_x509_certificates(chain_file)
        except ValueError:
            raise StartupError("--ssl-certfile must hold certificates in PEM") from None
        try:
            key = serialization.load_pem_private_key(key_file, self._password or None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise StartupError(
                "--ssl-keyfile must hold a private key in PEM, with the right "
                "--ssl-keyfile-password only if it is encrypted"
            ) from None
        if key.public_key() != chain[0].public_key():
            raise StartupError("--ssl-keyfile is not the key of --ssl-certfile's first certificate")
        certfile, keyfile = self._paths.values()
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(certfile, keyfile, self._password)
        except OSError as error:
            raise StartupError(f"cannot use --ssl-certfile: {error}") from None
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        pair = key.private_bytes(_PEM, *plain), b"".join(each.public_bytes(_PEM) for each in chain)
        return context, grpc.ssl_server_certificate_configuration([pair])
