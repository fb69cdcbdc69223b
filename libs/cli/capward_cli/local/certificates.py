"""A folder's own CA, which is kept, and the servers' certificate, which each start renews."""

import ipaddress
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Final

import msgspec
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from capward.mesh.base.errors import SetupError
from capward_cli.local.folder import write_secret

CA_LIFE: Final = timedelta(days=3650)
SERVER_LIFE: Final = timedelta(days=825)  # the most that Apple's systems accept
CLOCK_SKEW: Final = timedelta(hours=1)  # a client whose clock is behind still accepts them

Key = ec.EllipticCurvePrivateKey


class Files(msgspec.Struct, frozen=True):
    cert: str
    key: str
    ca: str


def issue(directory: Path, names: Iterable[str], *, peers: bool = False) -> Files:
    """Write a server certificate for these host names and addresses, and a CA if there is none.

    With `peers` it is a client's too, as the nodes of a NATS cluster demand of each other.
    """
    alternatives = x509.SubjectAlternativeName(map(_alternative, dict.fromkeys(names)))
    as_client = [ExtendedKeyUsageOID.CLIENT_AUTH] if peers else []
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, *as_client])
    return _issue(directory / "server", "capward", usage, alternatives)


def issue_client(directory: Path, name: str) -> Files:
    """The same for a client. Neither kind of certificate can stand in for the other."""
    return _issue(directory / name, name, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))


def _issue(stem: Path, subject: str, *extensions: x509.ExtensionType) -> Files:
    authority = stem.with_name("ca.pem")
    if not authority.exists():
        _create_authority(stem.parent)
    ca, ca_key = _load_authority(stem.parent)
    key = ec.generate_private_key(ec.SECP256R1())
    draft = _draft(_name(subject), key, ca.subject, ca_key, SERVER_LIFE, is_ca=False)
    for extension in extensions:
        draft = draft.add_extension(extension, critical=False)
    _write(stem, draft.sign(ca_key, hashes.SHA256()), key)
    return Files(str(stem.with_suffix(".pem")), str(stem.with_suffix(".key")), str(authority))


def _create_authority(directory: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"capward CA {secrets.token_hex(4)}")  # one client may trust several meshes
    draft = _draft(name, key, name, key, CA_LIFE, is_ca=True)
    _write(directory / "ca", draft.sign(key, hashes.SHA256()), key)


def _load_authority(directory: Path) -> tuple[x509.Certificate, Key]:
    with_remedy = f"Restore it, or delete {directory} and give every client the new ca.pem."
    try:
        ca = x509.load_pem_x509_certificate((directory / "ca.pem").read_bytes())
        key = serialization.load_pem_private_key((directory / "ca.key").read_bytes(), None)
        if not isinstance(key, Key) or key.public_key() != ca.public_key():
            raise ValueError
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        raise SetupError(f"the CA in {directory} is damaged. {with_remedy}") from None
    if ca.not_valid_after_utc < datetime.now(UTC):
        raise SetupError(f"the CA has expired. Delete {directory}, and hand out the new ca.pem.")
    return ca, key


def _draft(
    subject: x509.Name, key: Key, issuer: x509.Name, signer: Key, life: timedelta, *, is_ca: bool
) -> x509.CertificateBuilder:
    """With every extension that strict verification, Python's default from 3.13, asks for."""
    start = datetime.now(UTC) - CLOCK_SKEW
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        encipher_only=False,
        decipher_only=False,
    )
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + life)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(signed_by, critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alternative(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _write(stem: Path, certificate: x509.Certificate, key: Key) -> None:
    """The key goes first: a certificate that exists has one."""
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_secret(stem.with_suffix(".key"), secret.decode())
    write_secret(stem.with_suffix(".pem"), certificate.public_bytes(pem).decode())
    stem.with_suffix(".pem").chmod(0o644)  # public, and copied to other users' workers
