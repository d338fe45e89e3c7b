"""Names for the contents of pages. The disk cache stores them, so they must not change."""

from hashlib import blake2b

from ktray.attention.spec import PAGE_SIZE

_KEY_BYTES = 20
_PAGE_BYTES = 4 * PAGE_SIZE


class KeyChain:
    """A key for each full page of a sequence. It hashes the one before it, so it stands for the whole prefix."""

    def __init__(self, salt: str, key_name: str = "") -> None:
        """A named API key's chains begin with a hash of another personalisation, which no salt can give."""
        self.keys: list[bytes] = []
        self._last = blake2b(salt.encode(errors="surrogatepass"), digest_size=_KEY_BYTES, person=b"ktray salt").digest()
        if key_name:
            named = self._last + key_name.encode(errors="surrogatepass")
            self._last = blake2b(named, digest_size=_KEY_BYTES, person=b"ktray key name").digest()
        self._rest = b""

    def extend(self, tokens: bytes) -> None:
        tokens = self._rest + tokens
        end = len(tokens) - len(tokens) % _PAGE_BYTES
        for start in range(0, end, _PAGE_BYTES):
            self._last = blake2b(self._last + tokens[start : start + _PAGE_BYTES], digest_size=_KEY_BYTES).digest()
            self.keys.append(self._last)
        self._rest = tokens[end:]
