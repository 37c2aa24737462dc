"""What both ends derive from the job's token."""

import functools
import hashlib
import hmac
from typing import NamedTuple

import zmq
from zmq.utils import z85

NEEDS_TOKEN = (
    "This job's parameter servers are reached over a network, so it needs a secret. Make one with "
    '`python -c "import secrets; print(secrets.token_hex())"`, and set TORCHDIST_TOKEN to it in every task.'
)


class Pair(NamedTuple):
    """One side's keys."""

    public: bytes
    secret: bytes


class Keys(NamedTuple):
    """Both sides' keys."""

    server: Pair
    worker: Pair
    # On loopback, which other users cannot listen in on, a password keeps them out at no cost per message.
    encrypts: bool

    @property
    def password(self) -> bytes:
        return self.sign("password").encode()

    def sign(self, text: str) -> str:
        return hmac.new(self.server.secret, text.encode(), "sha256").hexdigest()


@functools.lru_cache(maxsize=4)
def derive(token: str, encrypts: bool = True) -> Keys:
    # scrypt makes guessing a weak token from recorded traffic slow.
    seed = hashlib.scrypt(token.encode(errors="surrogateescape"), salt=b"torchdist 1", n=1 << 14, r=8, p=1)
    server, worker = (z85.encode(half) for half in (seed[:32], seed[32:]))
    return Keys(Pair(zmq.curve_public(server), server), Pair(zmq.curve_public(worker), worker), encrypts)
