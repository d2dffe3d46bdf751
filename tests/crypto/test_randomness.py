import pickle
import subprocess
import sys

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from veilrec.crypto.randomness import Randomness, Stream, _derive

labels = st.lists(st.integers(-1, 12) | st.text('1,"] ', max_size=2), max_size=3)


def test_secure_keys_do_not_repeat_after_pickling():
    source = Randomness.secure()
    copies = [source, pickle.loads(pickle.dumps(source)), source.child("a"), source.child("a")]
    assert len({copy.key() for copy in copies for _ in range(3)}) == 12


def test_secure_keys_do_not_repeat_after_a_fork():
    script = (
        "import os; from veilrec.crypto.randomness import Randomness; source = Randomness.secure();"
        "source.key(); child = os.fork(); os.write(1, source.key()); child and os.wait()"
    )
    keys = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert len(keys) == 64
    assert keys[:32] != keys[32:]


def test_a_seeded_child_ignores_earlier_draws():
    used = Randomness.seeded(7)
    assert used.key() != used.key()
    assert used.child("a", np.int64(3)).key() == Randomness.seeded(7).child("a", 3).key()
    assert used.child("a", 3).key() != Randomness.seeded(7 + 2**64).child("a", 3).key()
    assert pickle.loads(pickle.dumps(used)).key() == used.key()


@given(labels, labels)
def test_children_agree_only_when_their_labels_do(first, second):
    source = Randomness.seeded(0)
    assert (source.child(*first).key() == source.child(*second).key()) == (first == second)


def test_labels_that_join_alike_stay_apart():
    paths = [(1, 2), (12,), ("12",), ("1", "2"), ("1, 2",), ('1", "2',), (), ("",)]
    assert len({Randomness.seeded(0).child(*path).key() for path in paths}) == len(paths)


def test_a_stream_is_aes_ctr_however_it_is_read():
    seed, stream = bytes(range(32)), Stream(bytes(range(32)), b"x")
    words = np.concatenate([stream.words(count) for count in (1, 0, 70_000, 3)])
    cipher = Cipher(algorithms.AES(_derive(seed, b"x")), modes.CTR((2).to_bytes(16, "big")))
    assert words.tobytes() == cipher.encryptor().update(bytes(words.nbytes))


def test_a_stream_depends_on_its_label_and_every_seed_word():
    same_xor = b"\x01\0\0\0" * 2 + bytes(24)
    inputs = [(bytes(32), b"x"), (bytes(32), b"y"), (same_xor, b"x"), (bytes(31) + b"\x01", b"x")]
    assert len({Stream(*pair).words(2).tobytes() for pair in inputs}) == 4


def test_uniform_is_uniform():
    values = Randomness.seeded(1).uniform(50_000)
    assert 0 <= values.min() <= values.max() < 1
    assert stats.kstest(values, "uniform").pvalue > 1e-3
