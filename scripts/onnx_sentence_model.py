"""Compares the ONNX file of Xenova/all-MiniLM-L6-v2, compiled, with ONNX Runtime at several sizes."""

import argparse

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import parigrad as pg

SIZES = [(2, 9), (3, 17), (4, 33), (2, 40), (5, 21), (3, 128), (1, 7)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", default="onnx/model.onnx", help="in the model's repository")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", parser.parse_args().file)
    model, session = pg.compile(pg.from_onnx(path)), onnxruntime.InferenceSession(path)
    generator = np.random.default_rng(0)
    for batch, length in SIZES:
        ids = generator.integers(1000, 30000, (batch, length))
        mask = np.arange(length) < generator.integers(2, length + 1, (batch, 1))
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        before = pg.stats().kernels_compiled
        actual, expected = model(**inputs)[0].numpy(), session.run(None, inputs)[0]
        print(
            f"{batch} x {length}: largest difference {np.abs(actual - expected).max():.1e} among values up to "
            f"{np.abs(expected).max():.1f}, {pg.stats().kernels_compiled - before} kernels compiled"
        )


if __name__ == "__main__":
    main()
