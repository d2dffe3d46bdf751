"""A client's CPU and upload for one encrypted report, against TenSEAL's tutorial parameters.

Usage: python benchmarks/ckks.py
"""

import statistics
import time

import numpy as np
import tenseal

from veilrec.crypto import sealing
from veilrec.crypto.ckks import Ckks
from veilrec.crypto.randomness import Randomness

SIZE = 237_184
LIMIT = 2**22
COHORTS = (6_040, 100_000)
REPEATS = 7


def tutorial_client(values):
    """Degree 8192, primes of 60, 40, 40 and 60 bits, scale 2^40: one full vector to a ciphertext."""
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, -1, [60, 40, 40, 60], n_threads=1)
    context.global_scale = 2**40
    chunks = np.split(values / LIMIT, range(4096, SIZE, 4096))
    return lambda: b"".join(tenseal.ckks_vector(context, chunk.tolist()).serialize() for chunk in chunks)


def veilrec_client(values, cohort):
    """The masked ciphertexts, and the mask's sealed seed."""
    scheme, seed = Ckks(SIZE, LIMIT, cohort), Randomness.secure().key()
    (secret, public), (_, sealing_key) = scheme.new_keys(), sealing.new_key_pair()
    decrypted = scheme.decrypt(secret, scheme.encrypt(public, values, seed), [seed], np.zeros_like(values))
    np.testing.assert_array_equal(decrypted, values)
    return lambda: scheme.encrypt(public, values, seed) + sealing.seal(sealing_key, seed, b"")


def main():
    direction = np.random.default_rng(0).normal(size=SIZE)
    values = (direction * LIMIT / np.linalg.norm(direction)).astype(np.int64)
    clients = {"tutorial": tutorial_client(values)}
    clients |= {f"cohort {cohort:,}": veilrec_client(values, cohort) for cohort in COHORTS}
    seconds, sizes = {name: [] for name in clients}, {}
    for _ in range(REPEATS):
        for name, client in clients.items():
            start = time.process_time()
            sizes[name] = len(client())
            seconds[name].append(time.process_time() - start)
    cpu = {name: statistics.median(times) for name, times in seconds.items()}
    for name in clients:
        print(
            f"{name:15} {cpu[name] * 1e3:6.1f} ms ({cpu['tutorial'] / cpu[name]:.1f}x less)"
            f" {sizes[name] / SIZE:6.1f} bytes a value ({sizes['tutorial'] / sizes[name]:.1f}x less)"
        )


if __name__ == "__main__":
    main()
