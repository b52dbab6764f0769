from dlctl.protocol.checkpoint_layout import CheckpointId, keep_newest, write_manifest
from dlctl.records.checkpoint_index import RUN_FOLDER, CheckpointIndex

NEEDS = ["course", "shard-0", "shard-1"]


def having(parts, *steps, generation=0, **label):
    label = {"format": 1, "sha256": "", "needs": NEEDS, **label}
    return {str(CheckpointId(generation, step, 0)): dict.fromkeys(parts, label) for step in steps}


def steps(names):
    return sorted(CheckpointId.parse(name).step for name in names)


def test_a_checkpoint_is_whole_across_hosts_and_takes_earlier_loose_parts():
    catalog = CheckpointIndex(
        {
            "a": having(["course", "shard-0"], 4, 8),
            "b": having(["shard-1"], 4),
            "c": having(["worker-0"], 1, 3, 5, loose=True),
        }
    )
    [whole] = catalog.complete()
    assert (whole.name.step, steps(whole.folders)) == (4, [3, 4])


def test_what_a_cut_off_host_saved_is_not_used_once_the_run_has_gone_on_without_it():
    listings = {"a": having(NEEDS, 4), "back": having(NEEDS, 5)}
    catalog = CheckpointIndex(listings, starts=[(0, None), (1, CheckpointId(0, 4, 0))])
    assert [each.name.step for each in catalog.complete()] == [4]
    assert steps(catalog.obsolete(3, set())["back"]) == [5]


def test_a_host_alone_does_not_take_what_a_full_disk_left_for_checkpoints(tmp_path):
    for checkpoint, parts in (having(NEEDS, 1, 2, 3) | having(["course"], 4, 5, 6)).items():
        (tmp_path / checkpoint).mkdir()
        for part, label in parts.items():
            write_manifest(tmp_path / checkpoint / f"{part}.json", label)
    keep_newest(tmp_path, 1)
    assert steps(path.name for path in tmp_path.iterdir()) == [2, 3, 4, 5, 6]


def test_pruning_spares_the_last_on_two_hosts_and_the_run_folders_own():
    listings = {
        "a": having(NEEDS, 2, 3, 4, 5),
        "full": having(NEEDS, 2, 3),
        RUN_FOLDER: having(NEEDS, 0, 1),
    }
    listings["a"] |= having(["shard-0"], 6)
    obsolete = CheckpointIndex(listings).obsolete(1, set())
    assert {place: steps(names) for place, names in obsolete.items()} == {
        "a": [2, 4],
        "full": [2],
        RUN_FOLDER: [0],
    }
