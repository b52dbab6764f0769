"""Chooses the checkpoint that a generation resumes from, and gets its parts to the hosts."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping

from dlctl.concurrency import run_in_thread
from dlctl.errors import SpecError, TrainingError
from dlctl.hosts.fleet import Fleet
from dlctl.hosts.host import Host
from dlctl.hosts.sync.transfer import read_chunks, upload
from dlctl.protocol import rpc
from dlctl.protocol.checkpoint_layout import (
    TRAIN_STATE,
    CheckpointId,
    data_file,
    find_damage,
    worker_shard,
)
from dlctl.protocol.paths import CHECKPOINTS
from dlctl.protocol.task_specs import ResumeSpec
from dlctl.records.checkpoint_index import RUN_FOLDER, Checkpoint, CheckpointIndex, PartCopy
from dlctl.records.event_writer import EventWriter
from dlctl.records.folder import RunFolder
from dlctl.spec.placement.tasks import PlacedTask, Placement
from dlctl.spec.run.sharding import Replicas

logger = logging.getLogger(__name__)


def prepare_resume_checkpoint(
    index: CheckpointIndex,
    not_after: CheckpointId | None,
    placement: Placement,
    replicas: Replicas | None,
    fleet: Fleet,
    writer: EventWriter,
) -> ResumeSpec | None:
    """Return the tasks' instructions for loading a checkpoint, or None to train from the start."""
    state, folder = writer.state, writer.folder
    is_resume = not state.has_trained  # and not a restart within one launch
    chosen, damage = _select_checkpoint(index, not_after, fleet, folder)
    if writer.host:
        _check_launcher_has_no_newer(index, chosen, not_after, writer)
    if damage and is_resume and not chosen:
        hint = "restore the files from a copy, or start a new run"
        raise SpecError("every checkpoint of this run is damaged or incomplete", *damage[:8], hint)
    for text in damage:
        writer.write({"type": "warning", "text": text})
    latest = state.last_saved
    absent = index.missing_parts(chosen) if replicas else None
    if absent and chosen and not not_after and not damage:
        name, parts = absent
        text = f"checkpoint {name} lacks {_some_of(parts)}; going on from step {chosen.name.step:,}"
        writer.write({"type": "warning", "text": text})
    elif latest and not not_after and (not chosen or chosen.name.step < latest["step"]):
        missing = f"the checkpoint of step {latest['step']:,} that {latest['host']} saved"
        if not chosen and is_resume and latest["host"] not in fleet.hosts:
            hint = f"resume with {latest['host']} among the hosts once, so that it is fetched"
            raise SpecError(f"the run folder has no checkpoint, and lacks {missing}", hint)
        if not damage and (is_resume or not chosen):
            start = f"step {chosen.name.step:,}" if chosen else "the start"
            text = f"{missing} is incomplete or out of reach; going on from {start}"
            writer.write({"type": "warning", "text": text})
    if chosen is None:
        return None

    logger.info("resuming from checkpoint %s", chosen.name)
    shards = [part for part in chosen.required_parts if part != TRAIN_STATE]
    rank_states = _assign_rank_states(chosen, placement)
    own_shards = _own_shards(shards, placement, replicas)
    destinations = _hosts_for_each_part(chosen, shards, own_shards, rank_states, placement)
    for text in () if is_resume else _describe_lost_shards(chosen, own_shards):
        writer.write({"type": "warning", "text": text})
    distributing = run_in_thread(_distribute, chosen, destinations, placement, fleet, folder)
    return {
        "name": str(chosen.name),
        # A run that stopped itself stays stopped if it is resumed only to fetch its outputs.
        "resumed": is_resume and not state.has_unfetched_outputs,
        "parts": {part: chosen.parts[part][0].checkpoint for part in destinations},
        "shards": shards,
        "own": rank_states,
        "transfers": fleet.result_of(distributing),
    }


# Choosing the checkpoint


def _select_checkpoint(
    index: CheckpointIndex, not_after: CheckpointId | None, fleet: Fleet, folder: RunFolder
) -> tuple[Checkpoint | None, list[str]]:
    """Return the newest complete checkpoint that passes its checksums, and the damage found."""
    verified: list[PartCopy] = []
    damage: list[str] = []
    unreadable = [copy for copy in index.copies if not copy.manifest]
    while True:
        eligible = (each for each in index.complete() if not not_after or each.name <= not_after)
        chosen = next(eligible, None)
        copies = [copy for each in chosen.parts.values() for copy in each] if chosen else []
        if not (unverified := [copy for copy in copies if copy not in verified]):
            break
        for copy, problem in _verify(unverified, fleet, folder):
            if problem:
                damage.append(_describe_damage(copy, problem))
                index.copies.remove(copy)
            else:
                verified.append(copy)
    for copy in unreadable:
        name = CheckpointId.parse(copy.checkpoint)
        if name and (not chosen or name >= chosen.name):
            damage.append(_describe_damage(copy, f"{copy.part}.json cannot be read"))
    return chosen, damage


def _check_launcher_has_no_newer(
    index: CheckpointIndex,
    chosen: Checkpoint | None,
    not_after: CheckpointId | None,
    writer: EventWriter,
) -> None:
    """Refuse to go back further than the launcher would, as that abandons what the launcher has."""
    state = writer.state
    name = CheckpointId.parse(state.fetched["checkpoint"]) if state.fetched else None
    if not name or index.is_abandoned(name) or (not_after and name > not_after):
        return
    if not chosen or chosen.name < name:
        raise TrainingError(f"only the launcher still has checkpoint {name}")


def _verify(
    copies: list[PartCopy], fleet: Fleet, folder: RunFolder
) -> Iterator[tuple[PartCopy, str | None]]:
    """Yield each copy with what is wrong with it. The hosts check their copies in parallel."""
    pending = []
    for copy in (copy for copy in copies if copy.location != RUN_FOLDER):
        client = fleet.hosts[copy.location].client
        call = rpc.VerifyCheckpointPart(checkpoint=copy.checkpoint, part=copy.part)
        pending.append((copy, client, client.call_async(call)))
    for copy in (copy for copy in copies if copy.location == RUN_FOLDER):
        yield copy, find_damage(folder.checkpoints, copy.checkpoint, copy.part)
    for copy, client, reply in pending:
        yield copy, client.result(reply, "check part")


def _describe_damage(copy: PartCopy, problem: str) -> str:
    where = "in the run folder" if copy.location == RUN_FOLDER else f"on {copy.location}"
    return f"checkpoint {copy.checkpoint} {where} is damaged: {problem}"


# Getting its parts to the hosts


def _assign_rank_states(checkpoint: Checkpoint, placement: Placement) -> dict[str, str]:
    """Choose the per-rank part that each worker loads.

    A worker whose own part is lost takes another worker's, from the same host if possible.
    """
    saved = sorted(checkpoint.parts.keys() - set(checkpoint.required_parts))
    if not saved:
        return {}
    assigned = {}
    for task in placement.workers:
        on_host = (p for p in saved if any(c.location == task.host for c in checkpoint.parts[p]))
        stem = task.name.file_stem
        assigned[str(task.name)] = stem if stem in saved else next(on_host, saved[0])
    return assigned


def _own_shards(
    shards: list[str], placement: Placement, replicas: Replicas | None
) -> dict[PlacedTask, str]:
    """Return the one shard that each worker needs, if the model is sharded as it was when saved."""
    own = {
        placement.workers[rank]: worker_shard(index, len(ranks))
        for ranks in replicas or ()
        for index, rank in enumerate(ranks)
    }
    return own if set(own.values()) == set(shards) else {}


def _describe_lost_shards(
    checkpoint: Checkpoint, own_shards: Mapping[PlacedTask, str]
) -> Iterator[str]:
    lost = defaultdict(list)
    for task, shard in own_shards.items():
        if all(copy.location != task.host for copy in checkpoint.parts[shard]):
            lost[task.host].append(shard)
    for host, shards in lost.items():
        yield f"{host} lacks {_some_of(shards)} of checkpoint {checkpoint.name}, so it gets a copy"


def _some_of(parts: list[str]) -> str:
    return ", ".join(parts[:4]) + (f" and {len(parts) - 4} more" if parts[4:] else "")


def _hosts_for_each_part(
    checkpoint: Checkpoint,
    shards: list[str],
    own_shards: Mapping[PlacedTask, str],
    rank_states: Mapping[str, str],
    placement: Placement,
) -> dict[str, list[str]]:
    """Return the hosts that need each part of the checkpoint."""
    shard_loaders = [task for task in placement.tasks if task.role == "ps"] or placement.workers
    hosts: dict[str, dict[str, None]] = defaultdict(dict)  # each value is an ordered set
    for task in (task for task in placement.tasks if task.role != "evaluator"):
        needed = [own_shards[task]] if task in own_shards else shards
        parts = [TRAIN_STATE, *(needed if task in shard_loaders else ())]
        if rank_state := rank_states.get(str(task.name)):
            parts.append(rank_state)
        for part in parts:
            hosts[part][task.host] = None
    # Each required part also goes to a second host, so that it survives the loss of any one.
    for part in (part for part in checkpoint.required_parts if len(hosts[part]) == 1):
        others = (task.host for task in reversed(placement.tasks) if task.host not in hosts[part])
        if second := next(others, None):
            hosts[part][second] = None
    return {part: list(names) for part, names in hosts.items()}


def _distribute(
    checkpoint: Checkpoint,
    destinations: Mapping[str, list[str]],
    placement: Placement,
    fleet: Fleet,
    folder: RunFolder,
) -> list[list[str]]:
    """Upload each part that no host has. Returns the host-to-host copies that tasks then make."""
    first_task_on = {task.host: str(task.name) for task in reversed(placement.tasks)}
    transfers = []
    for part, hosts in destinations.items():
        copies = checkpoint.parts[part]
        sources = [copy.location for copy in copies if copy.location != RUN_FOLDER]
        if not sources:
            sources.append(hosts[0])
            upload_part(copies[0], fleet.hosts[hosts[0]], folder)
        for number, receiver in enumerate([host for host in hosts if host not in sources]):
            # Each receiver becomes a source, so the time grows with the logarithm of the hosts.
            tasks = [first_task_on[sources[number // 2]], first_task_on[receiver]]
            transfers.append([*tasks, copies[0].checkpoint, part])
            sources.append(receiver)
    return transfers


def upload_part(copy: PartCopy, host: Host, folder: RunFolder) -> None:
    """Copy a part from the run folder to a host."""
    logger.debug("uploading %s/%s to %s", copy.checkpoint, copy.part, host.name)
    source = data_file(folder.checkpoints, copy.checkpoint, copy.part)
    upload(host.client, f"{CHECKPOINTS}/{copy.checkpoint}/{source.name}", read_chunks(source))
    host.client.call(
        rpc.WritePartManifest(checkpoint=copy.checkpoint, part=copy.part, manifest=copy.manifest)
    )
