"""Checkpoints are assembled from the parts on several hosts, and pruned safely."""

from dlctl.protocol.checkpoint_layout import CheckpointId, keep_newest, write_manifest
from dlctl.records.checkpoint_index import RUN_FOLDER, CheckpointIndex

NEEDS = ["course", "shard-0", "shard-1"]


def listing(parts, *steps, generation=0, **manifest):
    manifest = {"format": 1, "sha256": "", "needs": NEEDS, **manifest}
    return {
        str(CheckpointId(generation, step, 0)): dict.fromkeys(parts, manifest) for step in steps
    }


def steps(names):
    return sorted(CheckpointId.parse(name).step for name in names)


def test_a_checkpoint_is_complete_across_hosts_and_takes_earlier_loose_parts():
    index = CheckpointIndex(
        {
            "a": listing(["course", "shard-0"], 4, 8),
            "b": listing(["shard-1"], 4),
            "c": listing(["worker-0"], 1, 3, 5, loose=True),
        }
    )
    [checkpoint] = index.complete()
    assert (checkpoint.name.step, steps(checkpoint.folders)) == (4, [3, 4])


def test_what_a_cut_off_host_saved_is_not_used_once_the_run_has_gone_on_without_it():
    listings = {"a": listing(NEEDS, 4), "back": listing(NEEDS, 5)}
    index = CheckpointIndex(listings, starts=[(0, None), (1, CheckpointId(0, 4, 0))])
    assert [each.name.step for each in index.complete()] == [4]
    assert steps(index.obsolete(3, set())["back"]) == [5]


def test_a_host_that_prunes_alone_does_not_count_what_a_full_disk_left(tmp_path):
    for checkpoint, parts in (listing(NEEDS, 1, 2, 3) | listing(["course"], 4, 5, 6)).items():
        (tmp_path / checkpoint).mkdir()
        for part, manifest in parts.items():
            write_manifest(tmp_path / checkpoint / f"{part}.json", manifest)
    keep_newest(tmp_path, 1)
    assert steps(path.name for path in tmp_path.iterdir()) == [2, 3, 4, 5, 6]


def test_pruning_spares_the_newest_replicated_and_the_run_folders_newest():
    listings = {
        "a": listing(NEEDS, 2, 3, 4, 5),
        "full": listing(NEEDS, 2, 3),
        RUN_FOLDER: listing(NEEDS, 0, 1),
    }
    listings["a"] |= listing(["shard-0"], 6)
    obsolete = CheckpointIndex(listings).obsolete(1, set())
    assert {location: steps(names) for location, names in obsolete.items()} == {
        "a": [2, 4],
        "full": [2],
        RUN_FOLDER: [0],
    }
