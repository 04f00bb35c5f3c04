"""Imported once by the fork server, so that each rank starts in a moment."""

import gc
import os

os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed  # noqa: F401
import sklearn.metrics  # noqa: F401
from transformers import BertModel, MarianModel  # noqa: F401

import safetrain.run.commands
import safetrain.strategies.fsdp  # noqa: F401
import tests.support.faults  # noqa: F401

# Collecting garbage would touch, and so copy, every page of these modules in every rank.
gc.freeze()
