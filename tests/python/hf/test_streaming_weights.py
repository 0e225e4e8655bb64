"""Layers that do not stay in memory are read again from the checkpoint, and nothing that is computed changes."""

import errno
import gc
import logging
import os
import pickle
import shutil
import threading
import time
import weakref
from collections import Counter

import pytest
import torch
from hf_support import TOKENS, gradients, logits, lora_config, randomise_adapters, run_python
from quantised_checkpoints import fp8_blocks, write_quantised
from tiny_gguf import write_gguf
from tiny_models import write_tiny_checkpoint

import kt_kernel
from kt_kernel import _core
from kt_kernel.base import _blocks
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.ops._memory import require_memory
from kt_kernel.weights import _cache, _residence, _supply
from kt_kernel.weights._cache import weight_cache
from kt_kernel.weights._readers import readers

LAYERS = 6


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("six"), num_hidden_layers=LAYERS, dtype=torch.bfloat16)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "base")


def load(path, staying=None, **options):
    """`staying` is the bytes of weights that may stay in memory."""
    if staying is not None:
        weight_cache.limit(staying)
    model = kt_kernel.from_pretrained(path, **{"threads": 2} | options)
    return randomise_adapters(kt_kernel.get_peft_model(model, lora_config()))


def residences(model):
    return [experts.packed.handle.residence for experts in offloaded_modules(model).values()]


def staying(model):
    return [place for place, one in enumerate(residences(model)) if one.stays]


def assert_same_bits(model, other):
    expected = gradients(other)
    for _ in range(2):
        found = gradients(model)
        assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    assert torch.equal(logits(model), logits(other))


@pytest.fixture
def reads(monkeypatch):
    """The layer and the expert of each matrix that is read."""
    found, run = [], _supply.Task.run

    def noting(task):
        sources = [piece.store.func.__self__ for piece in task.pieces]
        found.extend((int(one.stored.name.split(".")[2]), one.slot) for one in sources if hasattr(one, "slot"))
        run(task)

    monkeypatch.setattr(_supply.Task, "run", noting)
    return found


def written(kind, folder):
    if kind == "fp8":
        return write_quantised(folder, fp8_blocks((16, 16)), hidden_size=56)[0]
    if kind == "stacked, with biases":
        return write_tiny_checkpoint(folder, "gpt_oss", dtype=torch.bfloat16)
    if kind == "shards":
        return write_tiny_checkpoint(folder, max_shard_size="30KB", dtype=torch.bfloat16)
    write_gguf(folder / "tiny.gguf", **{"split_max_tensors": 10} if kind == "split gguf" else {})
    return min(folder.glob("*.gguf"))


@pytest.mark.parametrize("kind", ["shards", "stacked, with biases", "fp8", "gguf", "split gguf"])
def test_every_format_gives_the_same_bits_through_one_slot(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(_residence, "SLOTS", 1)  # These models have only two layers.
    path = written(kind, tmp_path)
    model = load(path, 0, pools=2)
    assert_same_bits(model, load(path, pools=2))
    assert sum(one.has_memory for one in residences(model)) == 1


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_step_reads_each_streamed_layer_at_most_twice_and_those_that_stay_never(original, reads, is_checkpointed):
    whole = load(original)
    model = load(original, sum(one.nbytes for one in residences(whole)[:2]))
    assert staying(model) == [0, 4]
    if is_checkpointed:
        model.activation_checkpointing_enable()
    assert_same_bits(model, whole)
    gradients(model)
    reads.clear()
    gradients(model)
    # At each turn, the slots have the two layers that come next.
    assert Counter(layer for layer, expert in reads if expert == 0) == {1: 3, 2: 3, 3: 3, 5: 3}


def test_the_next_layers_are_read_before_they_are_used(original):
    layers = residences(model := load(original, 0))
    for place, expected in [(0, [0, 1]), (1, [1, 2]), (5, [2, 5]), (4, [3, 4]), (3, [2, 3])]:
        layers[place].hold()
        layers[place].release()
        assert [place for place, one in enumerate(residences(model)) if one.has_memory] == expected


def test_one_token_reads_only_its_own_experts(original, reads):
    whole, model = load(original), load(original, 0)
    reads.clear()
    with torch.no_grad():
        assert torch.equal(model.eval()(TOKENS[:1, :1]).logits, whole.eval()(TOKENS[:1, :1]).logits)
    assert len(set(reads)) == LAYERS * model.config.num_experts_per_tok < LAYERS * model.config.num_experts
    assert_same_bits(model, whole)


def test_only_weights_that_are_quantised_as_they_load_are_written_to_the_disk(original, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    gradients(load(original, 0))
    assert not list(tmp_path.iterdir())
    whole = load(original, weights="int8", pools=2)
    assert not list(tmp_path.iterdir())
    model = load(original, 0, weights="int8", pools=2)
    assert len(list(tmp_path.rglob("*.packed"))) >= LAYERS
    shutil.rmtree(tmp_path / "kt-moe")
    assert_same_bits(model, whole)
    assert sum(one.has_memory for one in residences(model)) == 2


def test_a_streamed_model_is_saved_merged_and_pickled_whole(original, tmp_path):
    whole, model = load(original), load(original, 0)
    assert torch.equal(logits(pickle.loads(pickle.dumps(load(original, 0)))), logits(whole))
    for name, one in {"whole": whole, "streamed": model}.items():
        one.merge_and_unload().save_pretrained(tmp_path / name)
    files = list((tmp_path / "whole").glob("*.safetensors"))
    assert files and all(file.read_bytes() == (tmp_path / "streamed" / file.name).read_bytes() for file in files)


def test_layers_make_room_and_come_back_when_there_is_room_again(original, monkeypatch):
    whole, model = load(original), load(original)
    shelf, size = residences(model)[0].lane.observer, residences(model)[0].nbytes
    monkeypatch.setattr(weight_cache, "_shelves", {shelf})
    with monkeypatch.context() as short:
        short.setattr(shelf, "spare", lambda: (3 - len(staying(model))) * size)
        weight_cache.relieve()
        assert staying(model) == [0, 2, 4]
        assert_same_bits(model, whole)
        short.setattr(_core, "available_memory", lambda: (3 - len(staying(model))) * size)
        require_memory(2 * size, "an optimizer")
        assert staying(model) == [0]
    for _ in range(4):
        weight_cache.relieve()
        gradients(model)
    assert len(staying(model)) >= LAYERS - _residence.SLOTS
    assert_same_bits(model, whole)


def test_training_streamed_experts_needs_room_for_all_their_weights(original, monkeypatch):
    weight_cache.limit(0)
    model = kt_kernel.from_pretrained(original, threads=2)
    needed = sum(one.nbytes for name, one in model.named_parameters() if ".experts." in name)
    monkeypatch.setattr(weight_cache, "_shelves", set())
    monkeypatch.setattr(_core, "available_memory", lambda: needed - 1)
    with pytest.raises(MemoryError, match="holding the chosen experts"):
        kt_kernel.train_experts(model)


def test_a_dropped_model_does_not_make_the_next_one_stream(original, monkeypatch):
    gc.disable()
    try:
        first = weakref.ref(kt_kernel.from_pretrained(original))
        monkeypatch.setattr(_cache.Shelf, "spare", lambda _: 2**40 if first() is None else 0)
        assert first() is not None
        assert len(staying(load(original))) == LAYERS
    finally:
        gc.enable()


def test_a_layer_whose_file_has_gone_is_never_dropped(folder, original, monkeypatch):
    model = load(folder)
    shutil.rmtree(folder)
    monkeypatch.setattr(weight_cache, "_shelves", {residences(model)[0].lane.observer})
    assert not weight_cache.drop_one()
    assert_same_bits(model, load(original))


def test_a_model_that_is_still_loading_survives_the_removal_of_its_files(folder, original, monkeypatch):
    monkeypatch.setattr(_cache, "_EAGER_BYTES", 0)
    run = _supply.Task.run

    def late(task):
        while folder.exists():
            time.sleep(0.01)
        run(task)

    monkeypatch.setattr(_supply.Task, "run", late)
    model = load(folder)
    shutil.rmtree(folder)
    assert_same_bits(model, load(original))


def join_readers():
    for thread in threading.enumerate():
        if thread.name == "kt-moe-read":
            thread.join()


def test_a_model_that_loads_in_the_background_keeps_no_buffer_of_its_reads(original, monkeypatch):
    monkeypatch.setattr(_cache, "_EAGER_BYTES", 0)
    has_returned, run = threading.Event(), _supply.Task.run

    def late(task):
        if threading.current_thread().name == "kt-moe-read":
            has_returned.wait()
        run(task)

    monkeypatch.setattr(_supply.Task, "run", late)
    model = load(original)
    has_returned.set()
    join_readers()
    assert all(layer.has_memory for layer in residences(model))
    assert _core.recycled_memory()["cached"] == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_exception_as_a_reader_starts_blocks_neither_the_next_step_nor_the_exit(original, monkeypatch, error):
    whole, model, start = load(original), load(original, 0), threading.Thread.start

    def failing(thread):
        if error is KeyboardInterrupt:
            start(thread)
        raise error

    join_readers()
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(threading.Thread, "start", failing)
        residences(model)[0].hold()
    assert_same_bits(model, whole)
    join_readers()
    assert readers._threads == 0  # The exit waits for this.


def overwrite(file):
    """One byte, with the file's times put back."""
    status = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-1, os.SEEK_END)
        byte = opened.read(1)[0]
        opened.seek(-1, os.SEEK_END)
        opened.write(bytes([byte ^ 1]))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def fail_to_read(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


MISHAPS = {
    "cut": lambda file, _: os.truncate(file, file.stat().st_size // 2),
    "replaced": lambda file, _: os.replace(shutil.copy(file, f"{file}.new"), file),
    "deleted": lambda file, _: file.unlink(),
    "overwritten": lambda file, _: overwrite(file),
    "unreadable": lambda _, patch: patch.setattr(os, "preadv", fail_to_read),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_file_that_fails_during_a_run_is_an_error_that_names_it(folder, mishap, monkeypatch):
    before = gradients(model := load(folder, 0))
    with monkeypatch.context() as patch:
        MISHAPS[mishap](file := folder / "model.safetensors", patch)
        for _ in range(2):
            with pytest.raises((ValueError, OSError), match=str(file)):
                gradients(model)
            assert all(parameter.grad is None for parameter in model.parameters())
    if mishap == "unreadable":
        assert all(torch.equal(after, before[name]) for name, after in gradients(model).items())


def test_a_file_system_without_direct_reads_serves_too(original, monkeypatch):
    whole, stock = load(original), os.open

    def refusing(path, flags, *rest, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return stock(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", refusing)
    assert_same_bits(load(original, 0), whole)


def test_the_checksum_of_a_file_does_not_depend_on_how_it_was_read(tmp_path):
    (path := tmp_path / "file").write_bytes(content := os.urandom(5 * _blocks.BLOCK + 123))
    digests = (_blocks.xxhash.xxh3_64_digest(content[at:][: _blocks.BLOCK]) for at in range(0, len(content), 2**18))
    expected = _blocks.xxhash.xxh3_128_hexdigest(b"".join(digest[::-1] for digest in digests))
    file = _blocks.block_file(path)
    extent = _blocks.Extent(path, file.stamp, _blocks.BLOCK + 5, 2 * _blocks.BLOCK)
    with _blocks.at_hand(_blocks.spans_of([extent], {file.stamp: file})):
        assert _blocks.bytes_at_hand(extent).tobytes() == content[extent.offset :][: extent.nbytes]
    assert file.unread_bytes == 3 * _blocks.BLOCK
    assert file.checksum() == expected


def test_a_slow_disk_gets_one_line_with_a_batch_that_would_hide_it(original, monkeypatch, caplog):
    model, run = load(original, 0), _supply.Task.run
    monkeypatch.setattr(_cache, "_NOTABLE_SECONDS", 0)
    monkeypatch.setattr(_supply.Task, "run", lambda task: time.sleep(0.05) or run(task))
    with caplog.at_level(logging.WARNING, "kt_kernel"):
        for _ in range(5):
            gradients(model)
    (line,) = caplog.messages
    assert f"of {TOKENS.numel()} tokens: a batch of" in line


def test_a_budget_that_nothing_fits_is_refused_with_the_need(original):
    with pytest.raises(MemoryError, match=r"needs [\d.]+ GB of memory .* `memory` allows 0.1 GB"):
        kt_kernel.from_pretrained(original, memory=0.1)


def test_a_layer_ends_with_its_last_handle(original):
    packed = next(iter(offloaded_modules(load(original)).values())).packed
    residence = weakref.ref(packed.handle.residence)
    packed.share_weights_of(packed.empty_bf16(plain=True))
    assert residence() is None


@pytest.mark.slow
def test_a_forked_child_reads_what_it_has_not_inherited_and_a_program_may_end_while_it_loads(original):
    code = """
import os, sys, torch, kt_kernel
from kt_kernel.weights import _cache
_cache._EAGER_BYTES = 0
torch.set_num_threads(1)
model, ids = kt_kernel.from_pretrained(sys.argv[1], threads=1).eval(), torch.arange(3, 27)[None]
_cache.weight_cache.limit(0)
_cache.Shelf.spare = lambda _: 0
tight = kt_kernel.from_pretrained(sys.argv[1], threads=1).eval()
with torch.no_grad():
    expected = tight(ids).logits
    if not (child := os.fork()):
        os._exit(not all(torch.equal(one(ids).logits, expected) for one in (model, tight)))
assert os.waitpid(child, 0)[1] == 0
_cache.Shelf.spare = lambda _: 1e12
kt_kernel.from_pretrained(sys.argv[1])
"""
    assert (done := run_python(code, original)).returncode == 0, done.stderr
