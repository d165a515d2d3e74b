"""Seeds that depend on what is drawn, never on which rank draws it or when."""

import hashlib


def derive_seed(*keys: int | str) -> int:
    """A 31-bit seed, which every generator and simulator accepts, that is the same for the same keys everywhere."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1
