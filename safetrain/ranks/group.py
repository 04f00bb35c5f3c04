"""Small messages between ranks.

They travel through the rendezvous store and not through collectives, so they still arrive when a device is broken
or a peer is stuck in an all-reduce, and a rank that takes an hour to tokenise times nobody out.
"""

import json
import os
import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safetrain.ranks.world import STORE_FILE, World

_LONGEST_PAUSE = 0.1

T = TypeVar("T")


class Group:
    def __init__(self, world: World) -> None:
        self.world = world
        self._store = _connect(world)
        # A blocking wait holds a client's lock, and the process group does such waits: it gets its own client.
        self._messages = dist.PrefixStore("messages", self._store.clone())  # type: ignore[attr-defined]
        self._round = 0

    def post(self, key: str, value: Any) -> None:
        self._messages.set(key, json.dumps(value))

    def has(self, key: str) -> bool:
        return bool(self._messages.check([key]))

    def read(self, key: str) -> Any:
        return json.loads(self._messages.get(key))

    def claim(self, key: str) -> bool:
        """True for the first rank that asks."""
        return self._messages.add(key, 1) == 1

    def wait(self, keys: list[str], seconds: float = float("inf")) -> bool:
        """Whether all keys arrived in time. It polls, so signals and the watchdog's thread are not held up."""
        deadline, pause = time.monotonic() + seconds, 0.001
        while not self._messages.check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        return True

    def exchange(self, value: Any) -> list[Any]:
        """Every rank gives a JSON value and gets all of them, in rank order."""
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.world.size)]
        self.post(keys[self.world.rank], value)
        self.wait(keys)
        return [self.read(key) for key in keys]

    def gather(self, value: T) -> list[T]:
        """Like `exchange`, for values too large for the store. It is a collective."""
        if self.world.size == 1:
            return [value]
        self.exchange("ready")  # Ranks may get here further apart than a collective's time-out.
        values = [value] * self.world.size
        dist.all_gather_object(values, value)
        return values

    def open_collectives(self, device: torch.device) -> None:
        """Start the process group: NCCL on GPUs, gloo elsewhere."""
        if not self.world.launched or dist.is_initialized():
            return
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore("collectives", self._store),
            rank=self.world.rank,
            world_size=self.world.size,
            device_id=device if on_gpu else None,
        )

    def close_collectives(self) -> None:
        if self.world.launched and dist.is_initialized():
            dist.destroy_process_group()


def _connect(world: World) -> dist.Store:
    if not world.launched:
        return dist.HashStore()
    store: dist.Store
    if path := os.environ.get(STORE_FILE):
        store = dist.FileStore(path)
    else:
        store, _, _ = next(dist.rendezvous("env://"))
    # torchrun keeps its store across restarts, and a process may do one run after another.
    attempt = f"safetrain/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    run = store.add(f"{attempt}/runs of rank {world.rank}", 1)
    return dist.PrefixStore(f"{attempt}/{run}", store)
