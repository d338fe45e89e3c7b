"""Noticing that a model's files have changed, and telling two models apart. No test here needs Ray."""

import json
import mmap
import os
import random
import shutil
import subprocess

import pytest

from ktray.cluster.fingerprint import fingerprint, same_model, same_weights
from ktray.weights import watch
from ktray.weights.watch import ModelFiles, WeightWatch

SIZE = 20_000


def write(path, seed, size=SIZE):
    path.write_bytes(random.Random(seed).randbytes(size))
    os.utime(path, (1e9, 1e9))
    return path


def gguf_set(folder, count):
    paths = [write(folder / f"m-{number:05}-of-{count:05}.gguf", number) for number in range(1, count + 1)]
    return paths[0], paths[-1]


def hub_folder(folder):
    """As in the hub's cache, the weight files are links."""
    names = ["a.safetensors", "b.safetensors"]
    (model := folder / "snapshot").mkdir()
    for name in names:
        (model / name).symlink_to(write(folder / f"blob-{name}", name))
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in names}}))
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        (model / name).write_text("{}")
    return model, model / names[-1]


LAYOUTS = {"file": lambda folder: 2 * [write(folder / "m.gguf", 0)], "set": lambda f: gguf_set(f, 3), "hub": hub_folder}


@pytest.fixture(params=LAYOUTS)
def files(request, tmp_path):
    """A model, and the one of its weight files that a test changes. That one is held open, as a mapping holds it."""
    model, victim = LAYOUTS[request.param](tmp_path)
    write(tmp_path / "other", "other")
    with victim.open("rb"):
        yield model, victim


def run(command, victim, folder):
    subprocess.run(["sh", "-ec", command, "sh", victim], cwd=folder, check=True)


@pytest.mark.parametrize(
    "command",
    [
        "cp other $1",
        "cp -p other $1",  # with the same size and mtime
        "dd if=other of=$1 bs=1 count=1 seek=999 conv=notrunc status=none",
        "truncate -s 100 $1",
        "echo >> $1",
        "mv $1 moved; cp other moved",
        "ln -L $1 linked; rm $1; cp other linked",
    ],
)
def test_a_write_to_mapped_weights_is_noticed_at_once_and_for_good(files, tmp_path, command):
    model, victim = files
    weights = WeightWatch(ModelFiles.of(model))
    assert weights.overwritten() is None
    run(command, victim, tmp_path)
    assert [weights.overwritten(), weights.overwritten()] == [victim, victim]


def test_a_write_through_a_mapping_is_noticed_before_the_writer_has_finished(files):
    model, victim = files
    with victim.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        weights = WeightWatch(ModelFiles.of(model))
        mapped[5] ^= 1
        assert weights.overwritten() == victim


@pytest.mark.parametrize(
    ("command", "is_replaced"),
    [
        ("cat $1 > copy", False),
        ("chmod a+r $1; chmod 600 $1", False),
        ("ln -L $1 linked", False),
        ("mv other $1", True),
        ("rm $1", True),
        ("mv $1 moved; cp other $1; echo >> $1", True),
    ],
)
def test_other_changes_leave_the_mapped_weights_in_use(files, tmp_path, command, is_replaced):
    model, victim = files
    stamps = ModelFiles.of(model)
    weights = WeightWatch(stamps)
    run(command, victim, tmp_path)
    assert (weights.overwritten(), stamps.replaced()) == (None, victim if is_replaced else None)


def test_a_new_config_matters_only_to_a_process_that_has_yet_to_load(tmp_path):
    model, _ = hub_folder(tmp_path)
    stamps = ModelFiles.of(model)
    weights = WeightWatch(stamps)
    (model / "config.json").write_text('{"rope_theta": 1}')
    assert (weights.overwritten(), stamps.replaced()) == (None, model / "config.json")


def test_a_watch_that_begins_late_does_not_vouch_for_the_time_before(files, tmp_path):
    model, victim = files
    stamps = ModelFiles.of(model)
    run("mv $1 moved; cp other moved", victim, tmp_path)
    assert WeightWatch(stamps).overwritten() == victim


def test_without_inotify_a_restored_mtime_still_hides_nothing(files, tmp_path, monkeypatch):
    model, victim = files
    monkeypatch.setattr(watch._libc, "inotify_init1", lambda _: -1)
    weights = WeightWatch(ModelFiles.of(model))
    assert weights.overwritten() is None
    run("sleep 0.02; cp -p other $1", victim, tmp_path)
    assert weights.overwritten() == victim


def test_a_thousand_shards_take_one_file_descriptor(tmp_path):
    model, victim = gguf_set(tmp_path, 1200)
    before = len(os.listdir("/proc/self/fd"))
    weights = WeightWatch(ModelFiles.of(model))
    assert len(os.listdir("/proc/self/fd")) <= before + 1
    write(victim, "other")
    assert weights.overwritten() == victim


def test_a_copy_is_the_same_model_and_a_change_in_any_file_makes_another(files, tmp_path):
    model, victim = files
    first = fingerprint(model)
    run("cp $1 copy; mv copy $1", victim, tmp_path)
    assert fingerprint(model) == first
    run("dd if=other of=$1 bs=1 count=8 seek=9999 conv=notrunc status=none", victim, tmp_path)
    assert not same_weights(fingerprint(model), first)
    assert not same_model(fingerprint(model), first)


def test_a_large_file_is_sampled_to_its_end(tmp_path):
    with (model := tmp_path / "m.gguf").open("wb") as file:
        file.truncate(8 << 30)
        first = fingerprint(model)
        file.seek(7 << 30)
        file.write(b"x" * (9 << 20))
    assert not same_weights(fingerprint(model), first)


def test_a_router_without_weights_is_judged_by_its_tokenizer_and_template(tmp_path):
    model, _ = hub_folder(tmp_path)
    routers = shutil.copytree(model, tmp_path / "text", ignore=shutil.ignore_patterns("*.safetensors*"))
    first = fingerprint(model)
    assert same_model(fingerprint(routers), first)
    (routers / "chat_template.jinja").write_text("{{ messages }}")
    assert not same_model(fingerprint(routers), first)
    shutil.copy(routers / "chat_template.jinja", model)
    assert same_weights(fingerprint(model), first)
