"""Plans a forward, makes room for it, and runs it again with less if memory still runs out."""

from __future__ import annotations

import functools
import logging
import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from ..backends.interface import Attention
from ..backends.kernels import Kernels
from ..geometry import Clip
from ..plan import Plan, Room, Route, Workload, choose, refusal, shrink
from ..settings import Settings
from ..units import GIB
from ..weights.layers import AttentionLayers, Layer, MlpLayers
from .schedule import Schedule

logger = logging.getLogger("h3lean")

Result = TypeVar("Result")

EVERYTHING = 2**62


class Host(Protocol):
    def room(self) -> Room: ...

    def make_room(self, free_bytes: int) -> None:
        """Evict weights until this much is free, or none are left."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def abandon_forward(self) -> None:
        """Release whatever a failed forward left pinned or cached."""

    def check_interrupt(self) -> None: ...


@dataclass(frozen=True)
class Job:
    """One forward, as a host describes it."""

    tokens: int
    blocks: Sequence[tuple[AttentionLayers, MlpLayers]]
    kernels: Kernels
    attentions: Sequence[Attention]
    guest_bytes_per_token: int = 0
    clip: Clip | None = None
    watched: bool = False  # other code reads the residual between blocks

    @property
    def layers(self) -> list[Layer]:
        return [each for attention, mlp in self.blocks for each in (*attention.all, *mlp.all)]

    @functools.cached_property
    def workload(self) -> Workload:
        device = self.kernels.platform.device
        return Workload(
            self.tokens,
            self.kernels.widths,
            self.kernels.platform.dtype.itemsize,
            self.kernels.stream_dtype.itemsize,
            attention_route=max(self.kernels.route(attention) for attention, _ in self.blocks),
            mlp_route=max(self.kernels.route(mlp) for _, mlp in self.blocks),
            can_compact=all(attention.out.convrot for attention, _ in self.blocks),
            folds_swiglu=all(
                mlp.gate_first and mlp.contract.route is Route.FUSED and not mlp.contract.rank for _, mlp in self.blocks
            ),
            adapter_rank=max(
                max(sum(layer.rank for layer in attention.qkv), attention.out.rank, mlp.expand.rank, mlp.contract.rank)
                for attention, mlp in self.blocks
            ),
            attention_scratch=max(attention.scratch for attention in self.attentions),
            keep_heads_together=any(attention.foreign for attention in self.attentions),
            weight_copy_bytes=max(
                max(sum(layer.copy_bytes for layer in attention.qkv), mlp.expand.copy_bytes + mlp.contract.copy_bytes)
                for attention, mlp in self.blocks
            ),
            guest_bytes_per_token=self.guest_bytes_per_token,
            processors=torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1,
            query_tile=max(attention.query_tile for attention in self.attentions),
            density=statistics.mean({attention.density for attention in self.attentions}),
        )

    def facts(self, plan: Plan) -> dict[str, str]:
        work = self.workload
        facts = {
            "memory": f"{self.tokens:,} tokens in {plan.peak_bytes / GIB:.2f} GiB of activations",
            "heads": plan.describe_heads(self.kernels.widths.heads),
            "chunks": f"chunks of {plan.chunk:,} and {plan.mlp_chunk:,} tokens",
            "attention": "attention " + " and ".join(sorted({attention.name for attention in self.attentions})),
            "linears": self.kernels.describe((work.attention_route, work.mlp_route), self.layers),
        }
        if plan.compact and work.attention_route is not Route.FUSED:
            facts["rounding"] = (
                "attention output held as INT8 to save memory, so results differ slightly from a roomier run"
            )
        return facts


class Engine:
    retries = True

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.plan: Plan | None = None  # that of the latest forward
        self._summary = ""
        self.notes: list[str] = []
        self.repeats = 0  # forwards of this run that ran out of memory
        self._plans: dict[Workload, Plan] = {}

    @property
    def report(self) -> str:
        return "; ".join([self._summary, *self.notes])

    def start_run(self) -> None:
        """Plans are kept from step to step until this is called."""
        self._plans.clear()
        self.notes.clear()
        self.repeats = 0

    def note(self, text: str) -> None:
        """Tell the user, once a run."""
        if text not in self.notes:
            self.notes.append(text)
            logger.warning("h3lean: %s", text)

    def working_set(self, job: Job, room: Room) -> int:
        """The bytes that the host should leave free. Raises if the job cannot fit."""
        return _with_guests(job.workload, self._choose(job, room))

    def run(self, job: Job, host: Host, forward: Callable[[Schedule], Result]) -> Result:
        """`forward` must start from its inputs each time: a failed try leaves the residual half updated."""
        work = job.workload
        plan = self._plans.get(work)
        if plan is None:
            if self._plans:  # what the host cached for another length would count as used
                host.abandon_forward()
            plan = self._choose(job, host.room())
            self._adopt(job, plan)
            host.make_room(_with_guests(work, plan))

        wanted, repeated = _with_guests(work, plan), None
        while True:
            self.plan = plan
            try:
                with self._schedule(job, plan, host) as schedule:
                    return forward(schedule)
            except Exception as error:
                if not (self.retries and host.is_out_of_memory(error)) or wanted == EVERYTHING:
                    raise
            # Outside the handler, so that the traceback no longer holds the failed forward's tensors.
            host.abandon_forward()
            self.repeats += 1
            smaller = self._shrink(job, plan, host)
            if smaller and smaller.compact != plan.compact and plan is not repeated:
                smaller = repeated = plan  # that form changes the result, so eviction alone gets a try first
            plan, wanted = (smaller, wanted + GIB) if smaller else (plan, EVERYTHING)
            logger.warning("h3lean: out of memory; evicting weights and repeating the step")
            self._adopt(job, plan)
            host.make_room(wanted)

    def _choose(self, job: Job, room: Room) -> Plan:
        plan = choose(job.workload, self.settings, room)
        if plan is None:
            raise refusal(job.workload, self.settings, room.free_bytes, job.clip)
        return plan

    def _shrink(self, job: Job, plan: Plan, host: Host) -> Plan | None:
        return shrink(job.workload, self.settings, plan)

    def _schedule(self, job: Job, plan: Plan, host: Host) -> AbstractContextManager[Schedule]:
        return nullcontext(Schedule(plan, job.kernels, host.check_interrupt))

    def _adopt(self, job: Job, plan: Plan) -> None:
        self._plans[job.workload] = plan
        self._summary = "; ".join(job.facts(plan).values())
        logger.info("h3lean: %s", self._summary)


def _with_guests(work: Workload, plan: Plan) -> int:
    return plan.peak_bytes + work.tokens * work.guest_bytes_per_token
