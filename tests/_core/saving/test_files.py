import errno
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rollick._core.saving.disk import require_free_space, reserve
from rollick._core.saving.files import atomic_file, is_saved, open_saved, remove_saved, saving


def save(folder, text, kind="note", version=1):
    with saving(folder, kind, version) as data:
        (data / "deep").mkdir()
        (data / "deep" / "a.txt").write_text(text)
        (data / "b.txt").write_text(text)


def read(folder):
    data = open_saved(folder, "note", 1)
    return {(data / "deep" / "a.txt").read_text(), (data / "b.txt").read_text()}


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    with atomic_file(tmp_path / "a.txt") as path:
        path.write_text("first")
    with pytest.raises(KeyboardInterrupt), atomic_file(tmp_path / "a.txt") as path:
        path.write_text("sec")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "first")]


def test_a_kill_at_any_step_of_a_save_leaves_a_whole_save(tmp_path, monkeypatch):
    folder, snapshots = tmp_path / "save", []
    save(folder, "first")

    def snapshot_before(function):
        def call(*args, **kwargs):
            snapshots.append(shutil.copytree(folder, tmp_path / f"killed-{len(snapshots)}"))
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, snapshot_before(getattr(os, name)))
        save(folder, "second")
    assert {frozenset(read(left)) for left in snapshots} == {frozenset({"first"}), frozenset({"second"})}
    for left in snapshots:
        save(left, "third")
        assert read(left) == {"third"}
        assert len(list(left.iterdir())) == 2


def test_a_failed_save_leaves_the_earlier_one_and_other_files(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert not is_saved(tmp_path)
    save(tmp_path, "first")
    with pytest.raises(OSError, match="full"), saving(tmp_path, "note", 1):
        raise OSError("full")
    with pytest.raises(OSError, match="No space left"), saving(tmp_path, "note", 1, nbytes=2**62):
        pass
    assert read(tmp_path) == {"first"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["manifest.json", "mine.txt", "rollick-data-1"]


@pytest.mark.parametrize("name", ["manifest.json", "rollick-data-1/b.txt", "rollick-data-1/deep/a.txt"])
@pytest.mark.parametrize("damage", [lambda text: text[:-2], lambda text: "x" + text[1:]])
def test_a_damaged_file_is_refused_by_name_and_can_be_replaced(tmp_path, name, damage):
    save(tmp_path, "first")
    (tmp_path / name).write_text(damage((tmp_path / name).read_text()))
    with pytest.raises(ValueError, match=re.escape(f"{Path(name).name} is damaged")):
        read(tmp_path)
    save(tmp_path, "second")
    assert read(tmp_path) == {"second"}


def test_missing_newer_and_foreign_saves_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no saved note"):
        read(tmp_path)
    save(tmp_path / "newer", "text", version=2)
    with pytest.raises(ValueError, match="version 2, which is newer"):
        read(tmp_path / "newer")
    save(tmp_path / "other", "text", kind="song")
    with pytest.raises(ValueError, match="rollick song, not a rollick note"):
        read(tmp_path / "other")
    (tmp_path / "manifest.json").write_text(json.dumps({"name": "an app"}))
    for folder in (tmp_path, tmp_path / "other"):
        with pytest.raises(FileExistsError, match="something other"):
            save(folder, "text")


def test_free_space_is_checked_for_a_folder_that_is_not_there_yet(tmp_path):
    require_free_space(tmp_path / "a" / "b", 1)
    with pytest.raises(OSError, match=r"needs 1024\.0 TiB"):
        require_free_space(tmp_path / "a" / "b", 2**50)


def tree(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def test_only_what_a_save_made_is_removed(tmp_path):
    with saving(tmp_path, "note", 1) as data:
        save(data / "inner", "text", kind="song")
    mine = [
        "rollick-data-1/inner/rollick-data-1/deep/mine.txt",
        "rollick-data-1/mine.txt",
        "rollick-data-7/mine.txt",
    ]
    for name in mine:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    save(tmp_path, "second")
    remove_saved(tmp_path, "song")
    assert read(tmp_path) == {"second"}
    remove_saved(tmp_path, "note")
    assert tree(tmp_path) == mine


def test_removing_a_save_takes_the_saves_in_it_and_its_folder(tmp_path):
    with saving(tmp_path / "save", "note", 1) as data:
        save(data / "inner", "text", kind="song")
    remove_saved(tmp_path / "save", "note")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "link", ["rollick-data-1", "rollick-data-1/deep", "rollick-data-1/b.txt", "manifest.json"]
)
@pytest.mark.parametrize("clean_up", [lambda folder: save(folder, "second"), remove_saved])
def test_no_link_is_followed_out_of_the_folder(tmp_path, link, clean_up):
    folder, outside = tmp_path / "save", tmp_path / "outside"
    save(folder, "first")
    outside.mkdir()
    (folder / link).symlink_to((folder / link).rename(outside / "moved"))
    (folder / ".unfinished-rollick-data-5").touch()
    (folder / "rollick-data-5").symlink_to(outside)
    (tmp_path / "link").symlink_to(folder)
    before = {name: (outside / name).read_bytes() for name in tree(outside)}
    remove_saved(tmp_path / "link")
    assert is_saved(folder)
    clean_up(folder)
    assert {name: (outside / name).read_bytes() for name in tree(outside)} == before


@pytest.mark.parametrize(
    "edit", [{"folder": "mine"}, {"files": {"../mine/b.txt": {"bytes": 4, "sha256": ""}}}]
)
def test_a_manifest_cannot_name_a_users_file(tmp_path, edit):
    save(tmp_path, "first")
    shutil.copytree(tmp_path / "rollick-data-1", tmp_path / "mine")
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | edit))
    with pytest.raises(ValueError, match=r"manifest\.json is damaged"):
        read(tmp_path)
    save(tmp_path, "second")
    assert tree(tmp_path / "mine") == ["b.txt", "deep/a.txt"]


def test_an_old_file_that_cannot_be_removed_does_not_fail_the_next_save(tmp_path, monkeypatch):
    """Windows cannot unlink a file that is mapped."""

    def unlink(path, real=os.unlink, **options):
        if "rollick-data-1/" in os.fspath(path):
            raise PermissionError(path)
        real(path, **options)

    save(tmp_path, "first")
    monkeypatch.setattr(os, "unlink", unlink)
    save(tmp_path, "second")
    assert read(tmp_path) == {"second"} and (tmp_path / "rollick-data-1" / "b.txt").exists()


def test_saves_into_one_folder_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda text: save(tmp_path, text), "abcdefgh"))
    assert len(read(tmp_path)) == 1 and len(list(tmp_path.iterdir())) == 2


def test_a_mount_that_cannot_flush_or_reserve_will_do_but_a_failing_disk_will_not(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    for code in (errno.EINVAL, errno.EOPNOTSUPP):
        save(tmp_path, str(code))
        with open(tmp_path / str(code), "wb") as file:
            reserve(file, 10)
        assert read(tmp_path) == {str(code)} and (tmp_path / str(code)).stat().st_size == 10
    code = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        save(tmp_path, "lost")
    assert read(tmp_path) == {str(errno.EOPNOTSUPP)}
