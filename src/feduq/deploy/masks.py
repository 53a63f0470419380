"""Pairwise masks (Bonawitz et al. 2017), without the recovery of sites that drop out. This is all the cryptography.

Each pair of sites agrees on a secret by X25519. From it, the job and the digest of one request, HKDF derives the key of
an AES-CTR stream. One of the pair adds the stream to its words and the other subtracts it, modulo 2⁶⁴. So the masks
cancel only in the sum over the whole roster, and only if every site got the same request.
"""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA, EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256, SHA384
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from feduq.deploy.roster import Roster
from feduq.errors import FeduqError, Refusal

# Two words stand before a site's own. The first is 0, so a sum that is not 0 there has masks left in it. The second is
# 0 too, or random where the site has failed, so the sum does not tell how many have.
HEADER = 2


class SiteFailed(FeduqError):
    """Raised for a sum in which some site has set the flag that it could not give its part."""


@dataclass(frozen=True)
class SignedKey:
    """A site's public X25519 key for one job, and its signature by the site's identity key. Both are in hex."""

    key: str
    signature: str


def sign(own: X25519PrivateKey, identity: EllipticCurvePrivateKey, job: str, roster: Roster) -> SignedKey:
    """Return the public part of a site's key, signed together with the job and the roster."""
    key = own.public_key().public_bytes_raw().hex()
    return SignedKey(key, identity.sign(_statement(key, job, roster), ECDSA(SHA384())).hex())


def pair_secrets(
    name: str, own: X25519PrivateKey, signed: Mapping[str, SignedKey], job: str, roster: Roster
) -> dict[str, bytes]:
    """Check that there is one signed key for each site of the roster, and return the secret with each other site."""
    if signed.keys() != roster.sites.keys():
        raise Refusal("The request does not have one key for each site of the roster.")
    if signed[name].key != own.public_key().public_bytes_raw().hex():
        raise Refusal(
            "It has lost this job's masking key, from kept/ in its folder. Start the job again with --overwrite."
        )
    found = {}
    for other in roster.sites.keys() - {name}:
        key, signature = signed[other].key, signed[other].signature
        try:
            roster.key(other).verify(bytes.fromhex(signature), _statement(key, job, roster), ECDSA(SHA384()))
            found[other] = own.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
        except (InvalidSignature, ValueError):
            raise Refusal(f"The key of {other} is not signed by that site for this job and roster.") from None
    return found


def masked(words: Tensor | None, count: int, name: str, pairs: Mapping[str, bytes], job: str, digest: bytes) -> Tensor:
    """Return the header and the site's `count` words under its masks. With None, it is the flag and noise."""
    if words is None:
        result = np.frombuffer(bytearray(secrets.token_bytes(8 * (HEADER + count))), np.uint64)
        result[0] = 0
    else:
        result = np.concatenate([np.zeros(HEADER, np.uint64), words.numpy().view(np.uint64)])
    zeros = bytes(result.nbytes)
    for other, secret in pairs.items():
        key = HKDF(SHA256(), 32, None, json.dumps(["feduq mask", job, digest.hex()]).encode()).derive(secret)
        # A key makes one stream only, so its counter can start at 0.
        stream = np.frombuffer(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(zeros), "<u8")
        (np.add if name < other else np.subtract)(result, stream, out=result)
    return torch.from_numpy(result.view(np.int64))


def unmasked_sum(parts: Iterable[Tensor]) -> Tensor:
    """Add all sites' masked words, and return the sum of their own words."""
    first, *others = (part.numpy().view(np.uint64) for part in parts)
    total = first.copy()
    for part in others:
        total += part
    if total[0]:
        raise FeduqError(
            "The sites' masks do not cancel: they have not all had the same requests in this job. Start it again."
        )
    if total[1]:
        raise SiteFailed(
            "A site could not give its part of a sum. A value may be too large or not a number, or its rows may not "
            "fit the job. Only that site's log names the cause, so ask each site to look."
        )
    return torch.from_numpy(total[HEADER:].view(np.int64))


def _statement(key: str, job: str, roster: Roster) -> bytes:
    return json.dumps(["feduq masking key", key, job, roster.content.decode()]).encode()
