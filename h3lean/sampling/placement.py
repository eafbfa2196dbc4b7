"""Where a run's blocks go. `parallel/placement.py` has the placements on several cards."""

from __future__ import annotations

from collections.abc import Callable

from ..plan import Plan, Room, choose, refusal, shrink
from ..settings import Settings
from .job import Job
from .retry import Host
from .schedule import Schedule


class OneCard:
    retries = True

    def __init__(self, settings: Settings, note: Callable[[str], None]) -> None:
        self.settings, self.note = settings, note

    def choose(self, job: Job, room: Room) -> Plan:
        """Raises if the job cannot fit."""
        plan = choose(job.workload, self.settings, room)
        if plan is None:
            raise refusal(job.workload, self.settings, room.free_bytes + room.squeezed_bytes, job.request.clip)
        return plan

    def shrink(self, job: Job, plan: Plan, host: Host) -> Plan | None:
        return shrink(job.workload, self.settings, plan)

    def schedule(self, job: Job, plan: Plan, host: Host) -> Schedule:
        return Schedule(plan, job.backends, host.check_interrupt)
