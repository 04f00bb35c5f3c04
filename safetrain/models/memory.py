"""Recognising that memory has run out, and giving it back."""

import errno
import gc

import torch

# What torch's allocator, mmap and C++ say when main memory runs out. None of them has an exception type of its own.
_MAIN_MEMORY = ("can't allocate memory", "Cannot allocate memory", "std::bad_alloc")
_DEVICE_MEMORY = ("out of memory", "_ALLOC_FAILED")


def is_out_of_main_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return isinstance(error, RuntimeError | OSError) and any(each in str(error) for each in _MAIN_MEMORY)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.distributed.DistError):
        return False  # NCCL's own allocation has failed, and its communicator cannot be used again.
    if isinstance(error, torch.OutOfMemoryError) or is_out_of_main_memory(error):
        return True
    return isinstance(error, RuntimeError) and any(each in str(error) for each in _DEVICE_MEMORY)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
