"""The trace's hashes, against the standard library."""

import hashlib
import hmac

from hypothesis import given
from hypothesis import strategies as st

from shared_core.audit import chain


@given(st.text(min_size=1, max_size=200), st.binary(max_size=200))
def test_a_keyed_hash_is_an_hmac_and_the_other_is_sha256(key, data):
    derived_key = hmac.digest(key.encode(), b"chain", "sha256")
    assert chain.hasher(key)(data).decode() == hmac.new(derived_key, data, "sha256").hexdigest()
    assert chain.hasher(None)(data).decode() == hashlib.sha256(data).hexdigest()
