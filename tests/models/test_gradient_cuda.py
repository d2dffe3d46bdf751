"""A GPU gives what the CPU gives, within the same bounds."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from models.gradient_support import VARIANTS, flat, gradient_step, population, silo_steps, silo_update, split
from support import one_sum
from torch import nn

import veilrec
from veilrec.models.gradient.private_sgd import GhostClipping

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
every_variant = pytest.mark.parametrize("variant", VARIANTS)


@pytest.fixture
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@every_variant
def test_a_round_sums_the_same_gradients(variant):
    on_cpu, on_gpu = (
        flat(one_sum(population(), gradient_step(variant, device=device), epsilon=np.inf).parts)
        for device in ("cpu", GPU)
    )
    assert on_cpu.any()
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)


@every_variant
@pytest.mark.parametrize("rate", [0.5, 1e-9], ids=["batches", "empty batches"])
def test_a_silo_takes_the_same_noisy_steps(variant, rate, caplog):
    on_cpu, on_gpu = (
        silo_update(
            silo_steps(variant, device, step_size=rate / 10),
            population(),
            noise_multiplier=1,
            sampling_rate=rate,
            steps=3,
        )
        for device in ("cpu", GPU)
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)
    assert not caplog.messages


def test_tf32_cannot_stretch_a_clipped_gradient(tf32):
    layer = nn.Linear(256, 256, device=GPU)
    ghost, first = GhostClipping(layer, {"weight": 1.0}), torch.eye(64, 1, device=GPU)
    # Equal entries all round the same way. Only the first user has a gradient.
    for value in np.linspace(1, 2, 50, endpoint=False) + 1 / 1500:
        losses = (layer(torch.full((64, 256), value, device=GPU)) * value * first).sum(1)
        assert 0.999 < ghost.gradients(losses, 0.1).total("weight").double().norm() <= 1


def test_workers_share_the_gpu_and_the_run_opens_without_one(tmp_path):
    options = {"model": "mult-vae", "trainer": "dp-sgd", "rounds": 3, "seed": 0, "quiet": True}
    on_cpu = veilrec.train(split().train, workers=1, **options)
    on_gpu = veilrec.train(split().train, tmp_path / "run", workers=2, device=GPU, **options)
    np.testing.assert_allclose(on_gpu.model.decoder[0][0], on_cpu.model.decoder[0][0], atol=1e-2)
    items = list(on_gpu.catalogue.ids[:3])
    code = "import sys, veilrec; print(*veilrec.recommend(veilrec.load(sys.argv[1]), sys.argv[2:])['item'])"
    printed = subprocess.check_output(
        [sys.executable, "-c", code, on_gpu.path, *items],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert printed.split() == veilrec.recommend(on_gpu, items)["item"].to_list()
