"""Secure sums: each site hides its numbers under masks that cancel only in the sum of all.

Each pair of sites agrees on a secret by X25519, from which one adds a mask and the other takes it
away. Each site also adds a mask of its own, and gives up its seed only once the server has every
site's numbers. So a reply that comes too late cannot be set against a repeat without that site.
This is the scheme of Bonawitz and others (2017), with a repeat in place of its secret sharing.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fedsim.privacy.curator import Floats

Words = NDArray[np.int64]
"""Fixed-point numbers, which add up modulo 2^64."""

_ONE = 2**24
_LARGEST = 2**28
"""So that the sum over 2,048 sites cannot wrap round."""


class SumKey:
    """A site's own, for one run. A `context` must name one sum, and never serve other numbers."""

    def __init__(self, secret: bytes) -> None:
        self._secret, self._key = secret, X25519PrivateKey.from_private_bytes(secret)

    @property
    def public(self) -> str:
        return self._key.public_key().public_bytes_raw().hex()

    def masked(self, words: Words, keys: Iterable[str], context: str) -> Words:
        """`keys` are the public ones of all the sites in the sum."""
        words = words + _mask(bytes.fromhex(self.seed(context)), len(words))
        for key in {*keys} - {self.public}:
            secret = self._key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
            mask = _mask(_derived(secret, f"pair {context}"), len(words))
            words = words + mask if self.public < key else words - mask
        return words

    def seed(self, context: str) -> str:
        """Of its own mask."""
        return _derived(self._secret, f"own {context}").hex()


def encoded(arrays: Mapping[str, Floats]) -> Words:
    """In order of name. Raises FloatingPointError for numbers that do not fit."""
    flat = np.concatenate([np.ravel(arrays[name]) for name in sorted(arrays)])
    if not (np.abs(flat) < _LARGEST).all():
        raise FloatingPointError("the numbers for a secure sum are too large")
    return np.asarray(np.round(flat * _ONE), np.int64)


def opened(
    replies: Iterable[Words], seeds: Iterable[str], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Floats]:
    """The sum of what the sites `encoded`."""
    total = np.sum([*replies], axis=0)
    for seed in seeds:
        total = total - _mask(bytes.fromhex(seed), len(total))
    names = sorted(shapes)
    parts = np.split(total / _ONE, np.cumsum([np.prod(shapes[name], dtype=int) for name in names]))
    return {name: part.reshape(shapes[name]) for name, part in zip(names, parts, strict=False)}


def _derived(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=purpose.encode()).derive(secret)


def _mask(seed: bytes, length: int) -> Words:
    stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), mode=None).encryptor()
    return np.frombuffer(stream.update(bytes(8 * length)), "<i8")
