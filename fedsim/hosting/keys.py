"""The key that says which site a node is: ECDSA in OpenSSH's format, as Flower reads it."""

from base64 import b64encode
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedsim.errors import InputError
from fedsim.io.files import write_atomically


def create_key(path: Path) -> str:
    """Write a new private key, and return its public half as one line."""
    key = ec.generate_private_key(ec.SECP384R1())
    content = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    write_atomically(path, content, secret=True)
    return public_line(key.public_key())


def read_private_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(path.read_bytes(), None)
    except OSError as error:
        raise InputError(
            f"Cannot read the key {path}: {error.strerror}. Make one with 'fedsim site key', "
            "and send what that prints to the server's operator."
        ) from error
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(
            f"{path} is not an ECDSA key in OpenSSH's format without a passphrase. "
            "Make one with 'fedsim site key --replace'."
        )
    return key


def parse_public_key(line: str) -> ec.EllipticCurvePublicKey:
    """Raises ValueError for anything else, and never repeats it: it may be a private key."""
    try:
        key = serialization.load_ssh_public_key(line.strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("a public key is one line that begins with 'ecdsa-sha2-'")
    return key


def public_line(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def public_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    """The form in which Flower sends and compares keys."""
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def key_fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """What `ssh-keygen -l` prints: short enough to compare over the telephone."""
    digest = serialization.ssh_key_fingerprint(key, hashes.SHA256())
    return f"SHA256:{b64encode(digest).decode().rstrip('=')}"
