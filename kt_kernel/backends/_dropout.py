"""The core's dropout mask in PyTorch, so that an expert computes the same function wherever it runs."""

import numpy as np
import torch
from torch import Tensor


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)


def _mix(value: np.ndarray) -> np.ndarray:
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


def row_keys(seed: int, slots: np.ndarray) -> Tensor:
    """[3, len(slots)] int32: a key for the gate, up and down adapters of each (token, slot)."""
    counters = 3 * slots.astype(np.uint64) + np.arange(1, 4, dtype=np.uint64)[:, None]
    keys = _mix(_mix(np.array([seed], np.uint64)) + counters * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
    return torch.from_numpy(keys.astype(np.uint32).view(np.int32))


def _fold(words: Tensor, shift: int) -> Tensor:
    """`words ^ words >> shift` on unsigned words, which PyTorch lacks."""
    return words ^ ((words >> shift) & ((1 << 32 - shift) - 1))


def dropped(keys: Tensor, columns: int, probability: float) -> Tensor:
    """[*keys.shape, columns] of bool."""
    words = torch.arange(columns, dtype=torch.int32, device=keys.device) * _signed(0x9E3779B9) + keys.unsqueeze(-1)
    words = _fold(words, 16) * _signed(0x85EBCA6B)
    words = _fold(words, 13) * _signed(0xC2B2AE35)
    threshold = min(int(float(np.float32(probability)) * 2**32), 2**32 - 1)
    return (_fold(words, 16) ^ -(2**31)) < threshold - 2**31
