"""Transforms that workers can import under any start method."""

import random

import numpy as np
import torch


def draw(example, rng):
    example["rng"] = int(rng.integers(2**62))
    example["globals"] = [random.getrandbits(62), int(np.random.randint(2**62)), int(torch.randint(2**62, ()))]
    return example


def add_draw(example, rng):
    return example | {"draw": int(rng.integers(2**62))}
