"""Which checkpoints count, which stay, and which one a run starts from."""

import errno
import math
import os
import shutil
from pathlib import Path

import pytest
from places import PART, add, data_of, fill, load, numbers, opened, put, save

from raymesh import ConfigError
from raymesh._checkpoints.disk import Disk
from raymesh._checkpoints.finding import find_checkpoints
from raymesh._checkpoints.folder import Folder
from raymesh._checkpoints.index import FORMAT, INDEX, METADATA
from raymesh._log import Log

STORED = Path(__file__).parents[1] / "stored"


def found_in(place):
    return [data_of(checkpoint) for checkpoint in find_checkpoints(place, Log())]


def test_a_later_run_finds_the_newest_and_two_are_kept(place, caplog):
    assert load(place) is None
    save(place, b"one", b"two", b"three")
    assert load(place) == b"three" and found_in(place) == [b"three", b"two"]
    assert set(Folder.at(place).names()) - {"writer.lock"} == {
        "commit-000000000002.ckpt",
        "commit-000000000003.ckpt",
    }
    assert not caplog.records


def test_the_top_of_a_bucket_and_a_file_uri_are_directories_too(bucket, tmp_path):
    for uri in (bucket.uri(""), bucket.uri("a b/ü/"), (tmp_path / "a b").as_uri()):
        save(uri, b"one", b"two", keep=1)
        assert found_in(uri) == [b"two"]
    assert numbers(tmp_path / "a b") == [2]


def test_an_incomplete_checkpoint_never_counts_and_goes_with_its_run(place, caplog):
    with opened(place) as checkpoints:
        add(checkpoints, b"one")
        folder = checkpoints.begin(2)
        contents = fill(folder, b"two")
        assert found_in(place) == [b"one"] and data_of(checkpoints.load()) == b"one"
        put(folder, PART, b"t")
        with pytest.raises(OSError, match=f"the size of {PART} is wrong"):
            checkpoints.complete(2, folder, contents, None)
    assert numbers(place) == [1] and not caplog.records


@pytest.mark.parametrize("keep", [1, 2])
def test_a_writer_that_is_killed_at_any_step_leaves_a_whole_checkpoint(mount, keep, caplog):
    """The directory is copied before each change to it, and each copy is then resumed."""
    copies = []

    def after_a_copy(change):
        def changed(*arguments, **options):
            ignore = shutil.ignore_patterns("*.lease")
            copy = shutil.copytree(mount, f"{mount}-{len(copies)}", ignore=ignore)
            copies.append((copy, list(complete)))
            return change(*arguments, **options)

        return changed

    complete = []
    with opened(mount, keep=keep) as checkpoints, pytest.MonkeyPatch.context() as patch:
        for owner, name in [(Disk, "note"), (Disk, "write"), (os, "fsync"), (os, "unlink")]:
            patch.setattr(owner, name, after_a_copy(getattr(owner, name)))
        for state in (1, 2, 3):
            add(checkpoints, bytes([state]))
            complete.append(state)
    assert len(copies) > 30
    for copy, done in copies:
        assert (load(copy) or b"\0")[0] in (len(done), len(done) + 1)
        save(copy, b"next", keep=1)
        assert len(set(os.listdir(copy)) - {"writer.lock"}) == 1 and load(copy) == b"next"
    assert not caplog.records


def test_a_members_late_write_to_an_abandoned_checkpoint_is_no_damage(tmp_path, caplog):
    with opened(tmp_path) as checkpoints:
        checkpoints.abandon(folder := checkpoints.begin(1))
    fill(folder, b"late")
    assert load(tmp_path) is None and numbers(tmp_path) == [] and not caplog.records


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ([3, 1, 2, math.nan, math.nan], [2, 4, 5]),
        ([math.nan, 5, None, 7, 6], [2, 4, 5]),
        ([1, 1, 1, 1], [1, 3, 4]),
        ([math.nan] * 3, [2, 3]),
        ([3, 2, 1], [2, 3]),
    ],
)
def test_the_best_is_kept_too_also_across_runs(tmp_path, scores, kept):
    for score in scores:
        with opened(tmp_path) as checkpoints:
            add(checkpoints, b"state", score)
    assert numbers(tmp_path) == kept


def test_keep_counts_from_the_newest_and_may_change(place):
    save(place, b"1", b"2", b"3", b"4", keep=3)
    assert numbers(place) == [2, 3, 4]
    save(place, b"5", keep=1)
    assert numbers(place) == [5]


@pytest.mark.parametrize("keep", [0, -1, 1.5, True, None, "2"])
def test_a_bad_keep_is_refused(tmp_path, keep):
    with pytest.raises(ConfigError, match="keep must be a whole number from 1 up"):
        save(tmp_path, keep=keep)


def test_the_users_files_stay(place):
    directory = Folder.at(place)
    theirs = ["best.ckpt", "commit-1.ckpt.bak", "notes.partial", "writer-notes.marker", "index"]
    (directory / "logs").make()
    for name in (*theirs, "logs/commit-000000000001.ckpt"):
        put(directory, name, b"mine")
    save(place, b"one", b"two", keep=1)
    save(place, b"three", keep=1)
    assert set(theirs) < set(directory.names()) and (directory / "logs").names()


def test_what_a_linked_checkpoint_points_to_stays(tmp_path):
    (original,) = save(tmp_path / "first", b"one")
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / original.name).symlink_to(original.path)
    assert load(tmp_path / "second") == b"one"
    save(tmp_path / "second", b"two", keep=1)
    assert numbers(tmp_path / "second") == [2] and load(tmp_path / "first") == b"one"


@pytest.mark.parametrize("name", [INDEX, METADATA, PART])
@pytest.mark.parametrize("damage", [Folder.remove, lambda folder, name: put(folder, name, b"[")])
def test_one_with_a_short_or_lost_file_is_skipped_and_left_alone(tmp_path, name, damage, caplog):
    older, newest = save(tmp_path, b"one", b"two")
    damage(newest, name)
    assert load(tmp_path) == b"one" and newest.name in caplog.text
    (third,) = save(tmp_path, b"three")
    assert numbers(tmp_path) == [1, 2, 3]
    damage(older, name)
    damage(third, name)
    for read in (load, found_in):
        with pytest.raises(ConfigError, match=r"every checkpoint .* is damaged"):
            read(tmp_path)


def test_a_runs_own_damaged_checkpoint_can_be_written_again(tmp_path):
    with opened(tmp_path) as checkpoints:
        add(checkpoints, b"one")
        add(checkpoints, b"two").remove(PART)
        assert checkpoints.load().number == 1
        with pytest.raises(FileExistsError):
            checkpoints.begin(1)
        folder = checkpoints.begin(2)
        checkpoints.complete(2, folder, fill(folder, b"again"), None)
        assert data_of(checkpoints.load()) == b"again"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b"[]\n"],
)
def test_a_damaged_file_of_an_old_format_falls_back(tmp_path, damage, caplog):
    shutil.copytree(STORED / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    newest = max(tmp_path.iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    with opened(tmp_path) as checkpoints:
        assert checkpoints.load().number == 1 and newest.name in caplog.text
        add(checkpoints, b"three")
    assert numbers(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_old_format_is_found_and_later_replaced(place, version):
    directory, stored = Folder.at(place), STORED / f"checkpoint-v{version}"
    directory.make()
    for file in filter(Path.is_file, stored.rglob("*")):
        put(directory, file.relative_to(stored).as_posix(), file.read_bytes())
    put(directory, "writing-0123.partial/of-a-dead-driver", b"")
    put(directory, "commit.partial", b"")
    with opened(place, keep=1) as checkpoints:
        found = checkpoints.load()
        assert (found.format, found.folder.name) == (version, max(stored.iterdir()).name)
        newest = add(checkpoints, b"new")
    assert set(directory.names()) - {"writer.lock"} == {newest.name}


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    _, newest = save(tmp_path, b"one", b"two")
    put(newest, INDEX, b'{"format": %d}\n' % (FORMAT + 1))
    with pytest.raises(ConfigError, match="needs a newer raymesh"):
        load(tmp_path)
    assert numbers(tmp_path) == [1, 2]


def test_a_checkpoint_that_is_named_or_renamed_is_no_silent_fresh_start(tmp_path, caplog):
    (only,) = save(tmp_path, b"one")
    with pytest.raises(ConfigError, match="is one checkpoint"):
        load(only.path)
    os.rename(only.path, tmp_path / "best.ckpt")
    assert load(tmp_path) is None and "ignored=['best.ckpt']" in caplog.text
    with pytest.raises(ConfigError, match=r"such as best\.ckpt, give its own path"):
        found_in(tmp_path)
    assert found_in(tmp_path / "best.ckpt") == [b"one"]


def test_resume_from_counts_only_until_the_directory_has_a_checkpoint(place, tmp_path):
    older, _ = save(place, b"one", b"two")
    assert load(None, resume_from=older) == b"one"
    assert load(tmp_path / "new", resume_from=place) == b"two"
    save(tmp_path / "new", b"2", b"3", keep=1, resume_from=older)
    assert numbers(tmp_path / "new") == [3] and numbers(place) == [1, 2]
    assert load(tmp_path / "new", resume_from=tmp_path / "gone") == b"3"


def test_a_resume_from_that_cant_be_used_is_an_error_at_the_start(tmp_path):
    (damaged,) = save(tmp_path / "old", b"one")
    damaged.remove(PART)
    (tmp_path / "empty").mkdir()
    for given, why in [
        (tmp_path / "typo", "doesn't exist"),
        (tmp_path / "empty", "there is no checkpoint in"),
        (damaged, f"{PART} is missing"),
        (__file__, "is no checkpoint of raymesh"),
        (3, "this int is no path"),
    ]:
        with pytest.raises(ConfigError, match=f"resume_from can't be used: .*{why}"):
            save(tmp_path / "new", resume_from=given)


def test_a_directory_that_vanished_is_made_again(place, caplog):
    with opened(place) as checkpoints:
        add(checkpoints, b"one", score=0)
        Folder.at(place).remove_all(first=INDEX)
        add(checkpoints, b"two", score=1)
        assert checkpoints.marker.problem() is None and checkpoints.best_score == 1
    assert load(place) == b"two" and "has vanished" in caplog.text


def test_a_directory_that_cant_be_written_is_an_error_at_the_start(tmp_path, bucket):
    (tmp_path / "file").touch()
    missing = bucket.uri().replace(bucket.name, "no-such-bucket")
    for unusable in (tmp_path / "file", tmp_path / "file/run", "", missing, "nope://a/b"):
        with pytest.raises(ConfigError, match=r"checkpoint_dir .*can't be used"):
            save(unusable)


@pytest.mark.parametrize("refused", ["PUT", "DELETE"])
def test_a_bucket_must_allow_writing_and_removing(bucket, refused):
    bucket.server.refusal = lambda method, _: method == refused and (403, "AccessDenied")
    with pytest.raises(ConfigError, match=r"checkpoint_dir s3://.*ACCESS_DENIED"):
        save(bucket.uri())


def test_a_directory_in_a_jobs_temporary_folder_is_refused(tmp_path, monkeypatch):
    copy = tmp_path / "session_1/runtime_resources/working_dir_files/_ray_pkg_0123"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    with pytest.raises(ConfigError, match="temporary copy of a Ray job's working_dir"):
        save("run1")
    assert not list(copy.iterdir())


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with opened(tmp_path, keep=1) as checkpoints:
        add(checkpoints, b"one")
        contents = fill(folder := checkpoints.begin(2), b"two")
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space left"):
            checkpoints.complete(2, folder, contents, None)
    assert numbers(tmp_path) == [1] and load(tmp_path) == b"one"


def test_storage_that_is_out_of_reach_is_no_reason_to_go_back(bucket):
    _, newest = save(bucket.uri(), b"one", b"two")
    bucket.server.refusal = lambda _, path: newest.name in path and (400, "Busy")
    with pytest.raises(ConfigError, match=f"{newest.name} can't be read"):
        load(bucket.uri())


def test_a_reader_follows_a_run_that_replaces_what_it_had_listed(tmp_path, monkeypatch, caplog):
    with opened(tmp_path, keep=1) as checkpoints:
        add(checkpoints, b"one")

        def list_and_then_write(_disk, path):
            monkeypatch.setattr(Disk, "names", names)
            listed = os.listdir(path)
            add(checkpoints, b"two")
            return listed

        names = Disk.names
        monkeypatch.setattr(Disk, "names", list_and_then_write)
        assert found_in(tmp_path) == [b"two"] and not caplog.records
