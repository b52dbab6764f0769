"""Chooses the checkpoint that a generation goes on from, and how its parts get to the hosts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from dlctl.concurrency import run_in_thread
from dlctl.errors import SpecError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.sync.transfer import read_chunks, upload
from dlctl.protocol import checkpoint_layout
from dlctl.protocol.checkpoint_layout import TRAIN_STATE, CheckpointId
from dlctl.protocol.frames import JsonObject
from dlctl.protocol.paths import CHECKPOINTS
from dlctl.records.checkpoint_index import RUN_FOLDER, Checkpoint, CheckpointIndex, PartCopy
from dlctl.records.event_writer import EventWriter
from dlctl.records.folder import RunFolder
from dlctl.spec.placement.tasks import Placement


def prepare_resume_checkpoint(
    catalog: CheckpointIndex,
    not_after: CheckpointId | None,
    placement: Placement,
    fleet: Fleet,
    recorder: EventWriter,
) -> JsonObject | None:
    """The tasks' order for loading it, or None to begin at the start."""
    folder, is_resumed = recorder.folder, not recorder.state.has_trained
    damage: list[str] = []
    chosen = _choose(catalog, not_after, fleet, folder, damage.append)
    if damage and is_resumed and not chosen:
        hint = "restore the files from a copy, or start a new run"
        raise SpecError("no checkpoint of this run is whole", *damage[:8], hint)
    for text in damage:
        recorder.record("warning", text=text)
    latest = recorder.state.last_saved
    if latest and not not_after and (not chosen or chosen.name.step < latest["step"]):
        missing = f"the checkpoint of step {latest['step']:,} that {latest['host']} saved"
        if not chosen and is_resumed and latest["host"] not in fleet.hosts:
            hint = f"resume with {latest['host']} among the hosts once, so that it is fetched"
            raise SpecError(f"the run folder has no checkpoint, and lacks {missing}", hint)
        if not damage and (is_resumed or not chosen):
            start = f"step {chosen.name.step:,}" if chosen else "the start"
            recorder.record("warning", text=f"{missing} cannot be had whole; going on from {start}")
    if chosen is None:
        return None
    order = fleet.result_of(run_in_thread(_deliver, chosen, placement, fleet, folder))
    # A run that stopped itself stays stopped if it is resumed to fetch its outputs.
    return order | {"resumed": is_resumed and not recorder.state.has_unfetched_outputs}


def _choose(
    catalog: CheckpointIndex,
    not_after: CheckpointId | None,
    fleet: Fleet,
    folder: RunFolder,
    on_damage: Callable[[str], None],
) -> Checkpoint | None:
    """The newest whole checkpoint whose parts pass their checksums."""
    sound: list[PartCopy] = []
    unreadable = [copy for copy in catalog.copies if not copy.manifest]
    while True:
        eligible = (each for each in catalog.complete() if not not_after or each.name <= not_after)
        chosen = next(eligible, None)
        copies = [copy for each in chosen.parts.values() for copy in each] if chosen else []
        if not (unchecked := [copy for copy in copies if copy not in sound]):
            break
        for copy, damage in _damage_of(unchecked, fleet, folder):
            if damage:
                on_damage(_named(copy, damage))
                catalog.copies.remove(copy)
            else:
                sound.append(copy)
    for copy in unreadable:
        name = CheckpointId.parse(copy.checkpoint)
        if name and (not chosen or name >= chosen.name):
            on_damage(_named(copy, f"{copy.part}.json cannot be read"))
    return chosen


def _deliver(
    origin: Checkpoint, placement: Placement, fleet: Fleet, folder: RunFolder
) -> JsonObject:
    """Uploads what no host has, and returns the tasks' order for the rest."""
    own = _own_parts(origin, placement)
    shards = [part for part in origin.required_parts if part != TRAIN_STATE]
    holders = [task for task in placement.tasks if task.role == "ps"] or placement.workers
    wanted: dict[str, dict[str, None]] = defaultdict(dict)
    for task in placement.tasks:
        if task.role != "evaluator":
            for part in [
                TRAIN_STATE,
                *(shards if task in holders else ()),
                own.get(str(task.name)),
            ]:
                if part:
                    wanted[part][task.host] = None
    porters = {task.host: str(task.name) for task in reversed(placement.tasks)}
    for part in origin.required_parts:  # so that it outlasts the loss of any one host
        if len(wanted[part]) == 1:
            wanted[part] |= dict.fromkeys(
                [host for host in porters if host not in wanted[part]][:1]
            )

    transfers = []
    for part, hosts in wanted.items():
        copies = origin.parts[part]
        have = [copy.location for copy in copies if copy.location != RUN_FOLDER]
        if not have:
            have.append(next(iter(hosts)))
            _upload(copies[0], have[0], fleet, folder)
        for number, host in enumerate([host for host in hosts if host not in have]):
            # Each host that has got it passes it on, so the time grows with the logarithm.
            sender = have[number // 2]
            transfers.append([porters[sender], porters[host], copies[0].checkpoint, part])
            have.append(host)
    return {
        "name": str(origin.name),
        "parts": {part: origin.parts[part][0].checkpoint for part in wanted},
        "shards": shards,
        "own": own,
        "transfers": transfers,
    }


def _own_parts(origin: Checkpoint, placement: Placement) -> dict[str, str]:
    """A worker whose part is lost takes that of another, from its own host if it can."""
    saved = sorted(origin.parts.keys() - set(origin.required_parts))
    chosen = {}
    for task in placement.workers if saved else ():
        near = (p for p in saved if any(copy.location == task.host for copy in origin.parts[p]))
        stem = task.name.file_stem
        chosen[str(task.name)] = stem if stem in saved else next(near, saved[0])
    return chosen


def _damage_of(
    copies: list[PartCopy], fleet: Fleet, folder: RunFolder
) -> Iterator[tuple[PartCopy, str | None]]:
    asked = [
        (
            copy,
            fleet.hosts[copy.location].client.call_async(
                "check_part", checkpoint=copy.checkpoint, part=copy.part
            ),
        )
        for copy in copies
        if copy.location != RUN_FOLDER
    ]
    for copy in copies:
        if copy.location == RUN_FOLDER:
            yield (
                copy,
                checkpoint_layout.find_damage(folder.checkpoints, copy.checkpoint, copy.part),
            )
    for copy, reply in asked:
        yield copy, fleet.hosts[copy.location].client.result(reply, "check_part")


def _named(copy: PartCopy, damage: str) -> str:
    where = "in the run folder" if copy.location == RUN_FOLDER else f"on {copy.location}"
    return f"checkpoint {copy.checkpoint} {where} is damaged: {damage}"


def _upload(copy: PartCopy, host: str, fleet: Fleet, folder: RunFolder) -> None:
    connection, place = fleet.hosts[host].client, (copy.checkpoint, copy.part)
    source = checkpoint_layout.data_file(folder.checkpoints, *place)
    upload(connection, f"{CHECKPOINTS}/{copy.checkpoint}/{source.name}", read_chunks(source))
    connection.call("label_part", checkpoint=copy.checkpoint, part=copy.part, label=copy.manifest)
