"""A real model, distilgpt2, from a volume into PyTorch, TensorFlow and JAX."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import tierline

from mounts import Mounts, backing_file, in_dram_tier, private_bytes, run

TOKENS = torch.tensor([[464, 2068, 7586, 21831, 18045, 625, 262, 16931]])


@pytest.fixture(scope="module")
def model(cluster: Mounts) -> Iterator[Mounts]:
    folder = cluster.folder("distilgpt2")
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(Path(os.environ["MODEL"], name), folder.a / name)
    yield folder
    shutil.rmtree(folder.a)


def test_the_package_comes_from_the_fresh_environment() -> None:
    package = Path(tierline.__file__).parent
    assert package.is_relative_to(sys.prefix)
    assert {"py.typed", "_native.pyi", "_native.abi3.so"} <= set(os.listdir(package))


@torch.inference_mode()
def test_the_logits_are_those_of_the_stock_loader(model: Mounts) -> None:
    expected = GPT2LMHeadModel.from_pretrained(os.environ["MODEL"])(TOKENS).logits
    for folder in (model.a, model.b):
        weights = {
            name: torch.from_dlpack(t) for name, t in tierline.load_safetensors(folder).items()
        }
        weights["lm_head.weight"] = weights["transformer.wte.weight"]
        with torch.device("meta"):
            network = GPT2LMHeadModel(GPT2Config.from_pretrained(folder)).eval()
        assert network.load_state_dict(weights, strict=False, assign=True).missing_keys == []
        assert network(TOKENS).logits.equal(expected)


def test_a_local_load_copies_nothing(model: Mounts, lending: None) -> None:
    before = private_bytes()
    loads = [tierline.load_safetensors(model.a) for _ in range(2)]
    first, second = ([torch.from_dlpack(tensor) for tensor in load.values()] for load in loads)
    assert all(tensor.sum().isfinite() for tensor in first)
    assert private_bytes() - before < sum(tensor.nbytes for tensor in first) / 50
    for one, other in zip(first, second, strict=True):
        assert in_dram_tier(one.data_ptr(), model)
        assert backing_file(one.data_ptr()) == backing_file(other.data_ptr())


def test_tensorflow_and_jax_read_the_same_tensors(model: Mounts) -> None:
    """In a process of their own, since their threads would not survive the tests that fork."""
    script = Path(__file__).with_name("other_frameworks.py")
    assert "82 tensors agree" in run(sys.executable, script, model.a, os.environ["MODEL"])
