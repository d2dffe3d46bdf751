import pytest
from hypothesis import given
from hypothesis import strategies as st

from veilrec.crypto import sealing, signing
from veilrec.errors import ReportError


def flip(data, bit):
    return (int.from_bytes(data) ^ 1 << bit % (8 * len(data))).to_bytes(len(data))


@given(st.binary(min_size=32, max_size=32), st.binary(max_size=16), st.integers(0, 999))
def test_a_sealed_seed_opens_only_unchanged_with_its_key_and_context(message, info, bit):
    private, public = sealing.new_key_pair()
    sealed = sealing.seal(public, message, info)
    assert len(sealed) == len(message) + sealing.SEALED_OVERHEAD
    assert sealing.unseal(private, sealed, info) == message
    for arguments in [
        (private, sealed, info + b"x"),
        (private, flip(sealed, bit), info),
        (private, sealed[: bit % len(sealed)], info),
        (private, bytes(len(sealed)), info),
        (private, sealing.seal(public, message * 3, info), info),
        (sealing.new_key_pair()[0], sealed, info),
    ]:
        with pytest.raises(ReportError):
            sealing.unseal(*arguments)


@pytest.mark.parametrize("public", [b"", bytes(31), bytes(32)])
def test_sealing_to_an_unusable_key_is_refused(public):
    with pytest.raises(ReportError):
        sealing.seal(public, b"seed", b"")


@given(st.binary(max_size=64), st.integers(0, 999))
def test_a_signature_holds_only_for_its_key_and_message(message, bit):
    private, public = signing.new_key_pair()
    signature = signing.sign(private, message)
    assert len(signature) == signing.SIGNATURE_BYTES
    signing.verify(public, signature, message)
    for arguments in [
        (public, signature, message + b"x"),
        (public, flip(signature, bit), message),
        (public, signature[: bit % 64], message),
        (flip(public, bit), signature, message),
        (public[:-1], signature, message),
    ]:
        with pytest.raises(ReportError):
            signing.verify(*arguments)
