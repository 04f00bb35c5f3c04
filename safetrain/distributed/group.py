"""Small messages between ranks.

They travel through the rendezvous store and not through collectives, so they still arrive when a device is broken
or a peer is stuck in an all-reduce, and a rank that takes an hour to tokenise times nobody out.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from safetrain.distributed.heartbeat import Activity
from safetrain.distributed.rendezvous import connect, store_is_rank_0s
from safetrain.distributed.stall_detector import BUSY_ALLOWANCE, DEFAULT_STALL_SECONDS, START_UP_SECONDS
from safetrain.distributed.world import World

_LONGEST_PAUSE = 0.1

T = TypeVar("T")


class Group:
    def __init__(self, world: World, stall_seconds: float = DEFAULT_STALL_SECONDS) -> None:
        self.world = world
        self._store = connect(world, max(stall_seconds, START_UP_SECONDS))
        # A blocking wait holds a client's lock, and the process group does such waits: it gets its own client.
        self._messages = dist.PrefixStore("messages", self._store.clone())  # type: ignore[attr-defined]
        self._round = 0
        self._opened_collectives = False
        self.activity = Activity()
        self.store_host = 0 if store_is_rank_0s(world) else None

    def post(self, key: str, value: Any) -> None:
        self._messages.set(key, json.dumps(value))

    def has(self, key: str) -> bool:
        return bool(self._messages.check([key]))

    def read(self, key: str) -> Any:
        return json.loads(self._messages.get(key))

    def read_each(self, prefix: str, ranks: Iterable[int]) -> dict[int, Any]:
        """What those ranks have posted so far under `prefix/rank`."""
        return {rank: self.read(f"{prefix}/{rank}") for rank in ranks if self.has(f"{prefix}/{rank}")}

    def claim(self, key: str) -> bool:
        """True for the first rank that asks."""
        return self._messages.add(key, 1) == 1

    def wait(self, keys: list[str], seconds: float = float("inf")) -> bool:
        """Whether all keys arrived in time. It polls, so signals and the watchdog's thread are not held up."""
        deadline = time.monotonic() + seconds
        pause = 0.001
        while not self._messages.check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)
        return True

    def exchange(self, value: Any, seconds: float = float("inf")) -> list[Any]:
        """Every rank gives a JSON value and gets all of them, in rank order; or none, if they are not in time."""
        self._round += 1
        self.activity.milestone()
        keys = [f"{self._round}/{rank}" for rank in range(self.world.size)]
        self.post(keys[self.world.rank], value)
        return [self.read(key) for key in keys] if self.wait(keys, seconds) else []

    def gather(self, value: T) -> list[T]:
        """Like `exchange`, for values too large for the store. It is a collective."""
        if self.world.size == 1:
            return [value]
        self.exchange("ready")  # Ranks may get here further apart than a collective's time-out.
        values = [value] * self.world.size
        dist.all_gather_object(values, value)
        return values

    def share(self, tensors: Mapping[str, Tensor], device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Rank 0's tensors on every rank, one at a time and in main memory. It is a collective."""
        kinds = [(name, each.shape, str(each.dtype).removeprefix("torch.")) for name, each in tensors.items()]
        for name, shape, dtype in self.exchange(kinds)[0]:
            tensor = tensors[name] if self.world.is_main else torch.empty(shape, dtype=getattr(torch, dtype))
            if self.world.size > 1:
                tensor = tensor.contiguous().to(device)
                dist.broadcast(tensor, 0)
            yield name, tensor.cpu()

    def open_collectives(self, device: torch.device, stall_seconds: float) -> None:
        """Start the process group: NCCL on GPUs, gloo elsewhere."""
        on_gpu = self.activity.spins_when_waiting = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore("collectives", self._store),
            rank=self.world.rank,
            world_size=self.world.size,
            device_id=device if on_gpu else None,
            # The watchdog must come first: this time-out would blame the rank that waits.
            timeout=timedelta(seconds=max(2 * BUSY_ALLOWANCE * stall_seconds, 1800)),
        )
        self._opened_collectives = True

    def close_collectives(self) -> None:
        if self._opened_collectives:
            dist.destroy_process_group()
