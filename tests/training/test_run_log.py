"""The metrics file, TensorBoard's event files, and the loss curve."""

import json
import sys
import tracemalloc

import numpy as np
import pytest
from full_disk import files_limited_to
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import parigrad as pg
from parigrad.cli.curve import loss_curve
from parigrad.training import run_log
from parigrad.training.run_log import RunLog


def log_steps(folder, resumed, last, offset=0.0, tensorboard=False):
    with RunLog(folder, resumed, tensorboard) as log:
        for step in range(resumed + 1, last + 1):
            log.write({"step": step, "loss": step + offset, "lr": 0.5})
        return log.losses()


def stored(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def on_the_board(folder):
    """By both of TensorBoard's readers, which must agree."""
    scalars = event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    tensors = plugin_event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload().Tensors("loss")
    points = [(event.step, event.value) for event in scalars]
    assert points == [(event.step, event.tensor_proto.float_val[0]) for event in tensors]
    return points


def test_a_record_is_on_disk_as_strict_json_once_it_is_written(tmp_path):
    with RunLog(tmp_path / "new", 0, False) as log:
        log.write({"step": np.int64(1), "loss": np.float32(0.5), "grad_norm": float("nan")})
        assert (tmp_path / "new" / "metrics.jsonl").read_text() == '{"step": 1, "loss": 0.5, "grad_norm": null}\n'
        log.write({"step": 1, "val_loss": 2.0})
        log.sync()
        assert log.losses() == ([1], [0.5])
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["metrics.jsonl"]


@pytest.mark.parametrize(("record", "named"), [({"loss": 1.0}, "'step'"), ({"step": 1, "sample": "a"}, "'sample'")])
def test_a_bad_record_is_refused_and_not_written(tmp_path, record, named):
    with RunLog(tmp_path, 0, False) as log, pytest.raises(pg.ArgumentError, match=named):
        log.write(record)
    assert stored(tmp_path) == []


def test_a_resume_has_each_step_once_wherever_the_file_was_torn(tmp_path):
    log_steps(tmp_path, 0, 4)
    whole = (tmp_path / "metrics.jsonl").read_bytes()
    for length in range(whole.index(b'{"step": 3'), len(whole) + 1):
        (tmp_path / "metrics.jsonl").write_bytes(whole[:length])
        assert log_steps(tmp_path, 2, 5, offset=0.5) == ([1, 2, 3, 4, 5], [1, 2, 3.5, 4.5, 5.5])
        assert [record["step"] for record in stored(tmp_path)] == [1, 2, 3, 4, 5]


def test_a_damaged_line_costs_no_other(tmp_path):
    log_steps(tmp_path, 0, 4)
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(path.read_bytes().replace(b'{"step": 2', b"\0\xff\0"))
    assert log_steps(tmp_path, 3, 4)[0] == [1, 3, 4]


def test_tensorboard_reads_each_step_once_after_resumes(tmp_path):
    log_steps(tmp_path, 0, 6, tensorboard=True)
    assert on_the_board(tmp_path) == [(step, step) for step in range(1, 7)]
    (events,) = (tmp_path / "tensorboard").iterdir()
    events.write_bytes(events.read_bytes()[:-9])
    log_steps(tmp_path, 2, 5, offset=0.25, tensorboard=True)
    log_steps(tmp_path, 3, 4, offset=0.5, tensorboard=True)
    assert on_the_board(tmp_path) == [(1, 1), (2, 2), (3, 3.25), (4, 4.5)]


def test_step_0_starts_afresh_and_leaves_other_files(tmp_path):
    log_steps(tmp_path, 0, 3, tensorboard=True)
    (tmp_path / "tensorboard" / "notes.txt").write_text("mine")
    assert log_steps(tmp_path, 0, 1, offset=0.5, tensorboard=True) == ([1], [1.5])
    assert on_the_board(tmp_path) == [(1, 1.5)]
    assert log_steps(tmp_path, 0, 0) == ([], [])
    assert [path.name for path in (tmp_path / "tensorboard").iterdir()] == ["notes.txt"]


def test_a_missing_extra_is_named_before_anything_is_dropped(tmp_path, monkeypatch):
    log_steps(tmp_path, 0, 3)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(pg.StateError, match=r'pip install "parigrad\[tensorboard\]"'):
        RunLog(tmp_path, 0, True)
    assert len(stored(tmp_path)) == 3


@pytest.mark.parametrize(("tensorboard", "named"), [(False, "metrics.jsonl"), (True, "tfevents")])
def test_a_full_disk_names_the_file_and_leaves_whole_records(tmp_path, tensorboard, named):
    with RunLog(tmp_path, 0, tensorboard) as log:
        with files_limited_to(300), pytest.raises(pg.FileError, match=f"cannot write .*{named}"):
            for step in range(1, 100):
                log.write({"step": step, "loss": 1.0})
        log.write({"step": 100, "loss": 2.0})
    assert stored(tmp_path)[-1] == {"step": 100, "loss": 2.0}
    assert not tensorboard or on_the_board(tmp_path)[-1] == (100, 2.0)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(pg.FileError, match="metrics.jsonl"):
        RunLog(tmp_path / "file", 0, False)


def test_the_losses_of_a_long_run_are_means_that_take_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(run_log, "MAX_POINTS", 64)
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {n}, "loss": {2 * n}}}\n' for n in range(1, 20001)))
    tracemalloc.start()
    steps, losses = log_steps(tmp_path, 20000, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000  # Lists of all the numbers would take over a megabyte.
    assert 32 <= len(steps) <= 64 and steps == sorted(set(steps))
    assert (steps[0], losses[0], steps[-1], losses[-1]) == (1, 2, 20000, 40000)
    np.testing.assert_allclose(losses, 2 * np.array(steps), atol=1)


def test_a_falling_line_in_ascii():
    assert loss_curve([10, 100], [9.0, 0.0], 16, "ascii").splitlines() == [
        "loss",
        "9.00 +*",
        "     | *",
        "     |  *",
        "6.00 +   *",
        "     |    *",
        "     |     *",
        "3.00 +      *",
        "     |       *",
        "     |        *",
        "0.00 +         *",
        "     +----------",
        "step  10     100",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252", "cp437", "unheard-of", None])
def test_a_million_points_fit_the_width_and_the_encoding(encoding):
    steps = np.arange(1, 1_000_001)
    text = loss_curve(steps, 1 + 4 * np.exp(-steps / 2e5), 60, encoding)
    lines = text.splitlines()
    assert text.isascii() == (encoding != "utf-8")
    assert max(map(len, lines)) == 60 and lines[-1].split() == ["step", "1", "1,000,000"]
    assert lines[1][6] != " " and len(lines[1]) < 10 and len(lines[-3]) == 60
    assert float(lines[1][:4]) == pytest.approx(5, abs=0.1) and lines[-3][:4] == "1.03"


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize(("count", "marks"), [(1, 1), (1000, 32)])
def test_one_point_or_a_flat_line_takes_the_row_of_its_label(encoding, count, marks):
    rows = loss_curve(range(1, count + 1), [2.7] * count, 39, encoding).splitlines()[1:-2]
    assert [(row[:5], len(row[7:].replace(" ", ""))) for row in rows if row[7:]] == [("2.700", marks)]


def test_the_curve_leaves_out_what_is_not_finite_and_tells_close_losses_apart():
    assert loss_curve([], [], 80, "utf-8") == loss_curve([1], [float("nan")], 80, "utf-8") == ""
    lines = loss_curve([1, 2, 3], [1.0003, 1.0, float("inf")], 40, "ascii").splitlines()
    assert [line.split()[0] for line in lines[1:11:3]] == ["1.0003", "1.0002", "1.0001", "1.0000"]
    assert lines[-1].split() == ["step", "1", "2"]
