"""Paths, commits and locks on a disk. tests/run/test_s3.py has them in S3."""

import os
import random
import threading
from pathlib import Path

import pytest

from raymoe.config import ConfigError
from raymoe.storage import StoragePath, commit, lock_folder
from tests.runs import small


def check_every_operation(folder):
    file, content = folder / "a b" / "é%20+.gz", random.Random(0).randbytes(11 * 2**20)  # in S3, more than one part
    assert (folder.exists(), folder.children(), file.size()) == (False, [], None)
    with pytest.raises(FileNotFoundError):
        file.read_bytes()
    file.write_bytes(b"old")
    file.write_bytes(content)
    file.copy_to(folder / "copy")
    (folder / "empty").write_bytes(b"")
    sizes = [(each.name, each.size()) for each in folder.children()]
    assert sizes == [("a b", None), ("copy", len(content)), ("empty", 0)]
    assert (folder / "copy").read_bytes() == content
    for each in (file.parent, folder / "empty", folder / "absent"):
        each.remove()
    assert folder.children() == [folder / "copy"]


def test_a_path_reads_writes_lists_and_removes(tmp_path):
    check_every_operation(StoragePath(tmp_path / "folder"))


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    file = StoragePath(tmp_path / "file")
    file.write_bytes(b"old")
    with pytest.raises(KeyError), file.writing() as stream:
        stream.write(b"new")
        raise KeyError
    assert (file.read_bytes(), os.listdir(tmp_path)) == (b"old", ["file"])


@pytest.fixture
def staging(tmp_path):
    (tmp_path / "staging").mkdir()
    for name in "abc":
        (tmp_path / "staging" / name).write_text(name)
    return tmp_path / "staging"


def test_a_power_cut_cannot_keep_a_commits_marker_and_lose_another_file(staging, tmp_path, monkeypatch):
    """A disk promises to keep only the contents and the names that were synced."""
    folder, contents, names, fsync, replace = tmp_path / "new/folder", set(), set(), os.fsync, os.replace

    def sync(descriptor):
        fsync(descriptor)
        contents.add(inode := os.fstat(descriptor).st_ino)
        if inode == folder.stat().st_ino:
            names.update(os.listdir(folder))

    def rename(source, target):
        assert os.stat(source).st_ino in contents
        assert Path(target).name != "a" or names == {"b", "c"}
        replace(source, target)

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(os, "replace", rename)
    commit(staging, folder, marker="a")
    assert {name: (folder / name).read_text() for name in names} == {"a": "a", "b": "b", "c": "c"}


def test_a_commit_that_is_called_off_shows_no_file(staging, tmp_path):
    with pytest.raises(ZeroDivisionError):
        commit(staging, tmp_path / "folder", marker="a", check=lambda: 1 / 0)
    assert not list(tmp_path.glob("folder/*"))


def test_a_locked_folder_refuses_or_waits(tmp_path):
    entered = threading.Event()

    def wait_for_it():
        with lock_folder(tmp_path, "to"):
            entered.set()

    with lock_folder(tmp_path, "to"):
        with pytest.raises(ConfigError, match="taken"), lock_folder(tmp_path, "to", refusal="taken"):
            pass
        threading.Thread(target=wait_for_it, daemon=True).start()
        assert not entered.wait(0.05)
    assert entered.wait(60)


def test_a_lock_removes_only_the_empty_folders_that_it_made(tmp_path):
    with lock_folder(tmp_path / "a/b", "to"), lock_folder(tmp_path, "to"), lock_folder(tmp_path / "c", "to"):
        (tmp_path / "c/file").touch()
    assert os.listdir(tmp_path) == ["c"]


@pytest.mark.parametrize("key", ["run.dir", "data.cache", "run.fork_from"])
@pytest.mark.parametrize("scheme", ["s3", "gs"])
@pytest.mark.parametrize(
    "url", ["://me:hunter2@runs/a", "://me:a/hunter2@runs", "://runs/a?k=hunter2", "x://hunter2", ":/hunter2"]
)
def test_a_url_that_may_hold_a_secret_is_refused_without_repeating_it(key, scheme, url):
    with pytest.raises(ConfigError, match=f"{key} must be a path, or a URL of the form") as refusal:
        small({key: scheme + url})
    assert "hunter2" not in str(refusal.value)
