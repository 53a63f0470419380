"""Making, reading and fingerprinting the federation's TLS certificates and the sites' keys."""

import ipaddress
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from feduq.errors import FeduqError

_LIFETIME = timedelta(days=3650)


def certificates(host: str) -> dict[str, bytes]:
    """Make a CA, and the certificates and keys for nginx and the SuperLink. Return their content by file name.

    The CA's own key is not kept, so it can sign nothing else.
    """
    authority, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    issuer = _name(f"feduq CA {fingerprint(authority.public_key())}")

    def signed(subject: x509.Name, key: ec.EllipticCurvePublicKey, *extensions: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        builder = builder.not_valid_before(now - timedelta(days=1)).not_valid_after(now + _LIFETIME)
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    files = {"ca.pem": signed(issuer, authority.public_key(), x509.BasicConstraints(True, 0), signs_certificates)}
    for stem, address in (("server", host), ("link", "127.0.0.1")):
        key, number = ec.generate_private_key(ec.SECP256R1()), as_number(address)
        names = x509.SubjectAlternativeName([x509.IPAddress(number) if number else x509.DNSName(address)])
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        files[f"{stem}.pem"] = signed(_name(f"feduq {stem}"), key.public_key(), names, usage)
        files[f"{stem}.key"] = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return files


def site_keys() -> dict[str, bytes]:
    """Make a site's pair of keys, by file name, in the curve and format that Flower's own tools take."""
    key = ec.generate_private_key(ec.SECP384R1())
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    return {"private.key": private, "key.pub": public_text(key.public_key())}


def public_text(key: ec.EllipticCurvePublicKey) -> bytes:
    """Return the content of a key.pub, which is one line in OpenSSH's format."""
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def read_public(path: Path) -> ec.EllipticCurvePublicKey:
    """Read a site's key.pub. A private key that was sent by mistake is refused."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "PRIVATE KEY" in text:
            raise FeduqError(
                f"{path} is a private key, which must never leave its site. "
                "The site should make a new one with feduq deploy key, and send its key.pub."
            )
        key = serialization.load_ssh_public_key(text.strip().encode())
    except FeduqError:
        raise
    except OSError as error:
        raise FeduqError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise FeduqError(f"{path} is not a key.pub as feduq deploy key writes it: one line of ECDSA, in UTF-8.")
    return key


def read_private(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FeduqError(f"{path} is missing, unreadable or damaged. Make a new key with feduq deploy key --overwrite.")
    return key


def fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """Return a hash of the key that is short enough to compare over the telephone."""
    return short_hash(public_text(key))


def short_hash(content: bytes) -> str:
    """Return 128 bits of a hash, in groups of four digits."""
    return sha256(content).digest()[:16].hex("-", 2)


def authority_fingerprint(certificate: str) -> str:
    """Return a short hash of the CA's certificate, given as PEM text."""
    return x509.load_pem_x509_certificate(certificate.encode()).fingerprint(hashes.SHA256())[:16].hex("-", 2)


def as_number(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse a host as an IP address. Return None if it is not one."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
