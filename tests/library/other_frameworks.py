"""other_frameworks.py FOLDER REFERENCE: checks the model in FOLDER through TensorFlow and JAX."""

import sys
from pathlib import Path

import jax
import numpy
import safetensors
import tensorflow

import tierline

folder, reference = map(Path, sys.argv[1:])


def address(tensor: tensorflow.Tensor) -> int:
    return numpy.from_dlpack(tensor).ctypes.data


loaded = tierline.load_safetensors(folder)
assert any(tensor.data_ptr() % 64 for tensor in loaded.values()), "nothing would need a copy"
with safetensors.safe_open(reference / "model.safetensors", "numpy") as stock:
    for name, tensor in loaded.items():
        expected = stock.get_tensor(name)
        # An operation is what aborts TensorFlow on a misaligned tensor.
        assert numpy.array_equal(tensorflow.multiply(tensor.tensorflow(), 1), expected), name
        assert numpy.array_equal(jax.numpy.from_dlpack(tensor), expected), name

# What tierline saves is aligned, so both take it in place.
theirs = {"tf": tensorflow.ones([4, 64], "bfloat16"), "jax": jax.numpy.ones((4, 64), "float32")}
theirs["fp8"] = jax.numpy.ones(256, "float8_e4m3fn")
tierline.save_safetensors(theirs, folder / "saved")
saved = tierline.load_safetensors(folder / "saved")
assert address(saved["jax"].tensorflow()) == saved["jax"].data_ptr()
assert float(tensorflow.reduce_sum(saved["tf"].tensorflow())) == 256
for tensor in saved.values():
    array = tensor.jax()
    assert (array.unsafe_buffer_pointer(), array.dtype) == (tensor.data_ptr(), tensor.dtype)
    assert (numpy.asarray(array).astype("float32") == 1).all()
print(len(loaded), "tensors agree")
