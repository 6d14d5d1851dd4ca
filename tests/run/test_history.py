"""metrics.jsonl in a long run, on a disk and in a real S3 server. Its thresholds are made small."""

import json
import random
from contextlib import contextmanager
from unittest import mock

import pytest

from raymoe.run import history
from raymoe.run.history import History, HistoryWriter
from raymoe.run.lock import locked
from raymoe.storage import StoragePath, growing
from raymoe.storage.parts import Parts, PartsWriter
from tests.s3 import s3  # noqa: F401
from tests.whole_runs import Crash, curve, run


@contextmanager
def counted_reads():
    sizes, read = [], Parts.read

    def counting(parts, start, end):
        sizes.append(len(content := read(parts, start, end)))
        return content

    with mock.patch.object(Parts, "read", counting):
        yield sizes


@pytest.fixture(autouse=True)
def _small_thresholds(monkeypatch):
    monkeypatch.setattr(growing, "PART_BYTES", 2000)
    monkeypatch.setattr(history, "INDEX_FROM", 1000)
    monkeypatch.setattr(history, "READ_BYTES", 300)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def lock(request, tmp_path):
    with locked(StoragePath(request.getfixturevalue("s3").url() if request.param == "s3" else tmp_path)) as held:
        yield held


def record_of(step, loss=1.0):
    return {"step": step, "loss": loss, "layer0/load": [step] * 80, "worker0/wait_s": 0.5, "mine": None}


def summaries(folder):
    file = History(folder).path.parts()
    return [(each.record, json.loads(file.read(each.start, each.end))) for each in History(folder).summaries(file)]


def assert_holds(folder, records):
    briefs = [{name: record[name] for name in ("step", "loss", "mine")} for record in records]
    assert list(History(folder).records()) == records
    assert summaries(folder) == list(zip(briefs, records, strict=True))
    assert History(folder).last() == (records[-1] if records else {})


def test_any_appends_and_rewinds_of_an_old_file_leave_each_step_once(lock):
    chance, records = random.Random(0), [record_of(step) for step in range(1, 31)]
    content = "".join(json.dumps(record) + "\n" for record in records)
    (lock.folder / "metrics.jsonl").write_bytes(content.encode()[:-1])  # as one object, and cut by a crash
    for back in (0, 15, 3, 12, 1, 1000, 2):
        step, writer = max(len(records) - back, 0), HistoryWriter(lock)
        del records[step:]
        assert writer.rewind(step) == (records[-1] if records else {})
        for _ in range(chance.randint(5, 14)):
            records.append(record_of(len(records) + 1, chance.random()))
            writer.append(records[-1])
            if chance.random() < 0.4:
                writer.sync()
        writer.sync()
        assert_holds(lock.folder, records)
        assert list(History(lock.folder).records(after=step)) == records[step:]


def test_an_upload_and_a_resume_move_no_more_bytes_late_than_early(lock):
    writer, costs = HistoryWriter(lock), []
    writer.rewind(0)
    for first in (1000, 1030, 1300):
        for step in range(History(lock.folder).last().get("step", 999) + 1, first + 31):
            writer.append(record_of(step))
            if step % 10 == 0:
                with mock.patch.object(PartsWriter, "write", autospec=True, side_effect=PartsWriter.write) as write:
                    writer.sync()
                assert sum(len(call.args[1]) for call in write.call_args_list) < 10_000
        with counted_reads() as reads:
            writer = HistoryWriter(lock)
            assert writer.rewind(first + 25)["step"] == first + 25
        costs.append(sum(reads))
    assert max(costs) < 10_000 and History(lock.folder).path.parts().size > 150_000


def test_an_index_that_is_cut_gone_or_of_other_metrics_changes_no_curve(tmp_path):
    records = [record_of(step) for step in range(1, 21)]
    with locked(StoragePath(tmp_path)) as held:
        writer = HistoryWriter(held)
        for record in records:
            writer.append(record)
    index, metrics = tmp_path / "metrics-index.jsonl", tmp_path / "metrics.jsonl"
    whole = index.read_bytes()
    for content in (whole[:700], whole[:300] + whole[700:], whole.replace(b'"format":1', b'"format":99'), b""):
        index.write_bytes(content)
        assert_holds(tmp_path, records)
    index.write_bytes(whole)
    metrics.write_bytes(metrics.read_bytes().replace(b'"loss":1.0', b'"loss":2.0'))
    assert_holds(tmp_path, [record | {"loss": 2.0} for record in records])


def copy_folder(source, target):
    """As `aws s3 sync` would."""
    for each in source.children():
        if each.size() is None:
            copy_folder(each, target / each.name)
        else:
            for start in each.part_starts():
                each.part(start).copy_to((target / each.name).part(start))


@pytest.mark.slow
def test_a_run_in_s3_has_parts_until_it_finishes_there_or_on_a_disk(s3, text, tmp_path):  # noqa: F811
    folder, keys = StoragePath(s3.url()), {"checkpoint.every": 2, "checkpoint.background": False}
    run(text, tmp_path / "unbroken")
    with pytest.raises(Crash):
        run(text, folder, keys, crash_at=9)
    assert History(folder).is_in_parts() and len(curve(folder)) < 8 <= History(folder).last()["step"]
    copy_folder(folder, StoragePath(tmp_path / "copy"))
    for each in (folder, StoragePath(tmp_path / "copy")):
        run(text, each, keys)
        assert curve(each) == curve(tmp_path / "unbroken") and not (each / "metrics.jsonl.parts").exists()
