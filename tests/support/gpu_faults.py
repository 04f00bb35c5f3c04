"""What tests plant in, or record from, a rank on a GPU, as `prepare` for `run_ranks`."""

import json
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.models.bert import modeling_bert

from safetrain.distributed.world import STORE_FILE
from safetrain.tasks.core.batch import Batch
from safetrain.training import loop
from safetrain.training.fast_paths import chunked_loss, masks


def share_the_first_gpu(rank):
    """Makes each rank a node of its own with the same GPU. NCCL refuses that, and gloo does not."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    init = dist.init_process_group
    dist.init_process_group = lambda backend, **options: init("gloo", **options | {"device_id": None})


def count_syncs(rank):
    """Leaves in syncs<rank>.json the waits for the GPU from the start of step 2 to the start of step 3."""
    import gpu_tensors

    run_step = loop.run_step

    def counting(job, strategy, step, *args):
        if step == 3:
            record = {"syncs": Counter(gpu_tensors.syncs), "micro_batches": len(job.step_batches(2))}
            Path(f"syncs{rank}.json").write_text(json.dumps(record))
        gpu_tensors.syncs.clear()
        return run_step(job, strategy, step, *args)

    loop.run_step = counting


def count_kernel_calls(rank):
    """Appends to kernel.txt the longest row of each call of the variable-length kernel."""
    from torch.nn.attention import varlen

    kernel = varlen.varlen_attn

    def counting(*args, **options):
        with Path("kernel.txt").open("a") as file:
            print(args[5], file=file)
        return kernel(*args, **options)

    varlen.varlen_attn = counting


def ignore_windows(rank):
    masks.BatchMasks.hides_only_padding = lambda self, mask: True


def halve_the_heads_gradient(rank):
    add_product = chunked_loss._add_product
    chunked_loss._add_product = lambda total, left, right: add_product(total, left / 2, right)


def need_half_precision(rank):
    """As flash attention does."""
    forward = modeling_bert.BertSelfAttention.forward

    def strict(self, hidden_states, *args, **kwargs):
        if hidden_states.is_cuda and not torch.is_autocast_enabled("cuda"):
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        return forward(self, hidden_states, *args, **kwargs)

    modeling_bert.BertSelfAttention.forward = strict


def leave_labels_on_the_cpu(rank):
    move = Batch.to

    def moved(batch, device):
        placed = move(batch, device)
        placed.inputs["labels"] = batch.inputs["labels"]
        return placed

    Batch.to = moved


def have_an_old_driver(rank):
    """The driver's own library still counts the GPUs."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    torch.cuda.is_available = lambda: False
    torch.cuda.init = init


def have_an_old_card(rank):
    import gpu_runtime

    gpu_runtime.CAPABILITY = (7, 5)


@dataclass
class AsSlurmTask:
    """Leaves a rank only what `srun` gives one of two tasks. A `bound` task sees its own GPU alone."""

    port: int
    bound: bool
    nodes: int = 1

    def __call__(self, rank):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", STORE_FILE):
            del os.environ[name]
        node, local_rank = (0, rank) if self.nodes == 1 else (rank, 0)
        os.environ.update(
            MASTER_PORT=str(self.port),
            SLURM_JOB_ID="7",
            SLURM_STEP_ID="0",
            SLURM_STEP_NUM_TASKS="2",
            SLURM_STEP_TASKS_PER_NODE="2" if self.nodes == 1 else "1(x2)",
            SLURM_STEP_NODELIST="127.0.0.[1-2]",
            SLURM_PROCID=str(rank),
            SLURM_LOCALID=str(local_rank),
            SLURM_NODEID=str(node),
        )
        if self.bound:
            os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
