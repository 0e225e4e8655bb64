"""The packed cache: a sound file is mapped, and no other is ever used."""

import logging
import os
import shutil
import signal
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from reference import Case, assert_same_bits
from tiny_models import tiny_model, write_tiny_checkpoint

import kt_kernel
from kt_kernel import _core
from kt_kernel.checkpoint._shards import StoredTensor
from kt_kernel.ops._formats import FORMATS
from kt_kernel.ops._packed import PackedExperts
from kt_kernel.ops._store import SEGMENT_ALIGNMENT, Placement
from kt_kernel.weights import _packed_cache as _packed_file
from kt_kernel.weights._packed_cache import map_or_pack

CASE = Case(has_bias=True)
TOKENS = torch.arange(3, 27).view(2, 12)


def allocate(pools=2, weights="bf16"):
    sizes = CASE.experts, CASE.hidden, CASE.intermediate
    return PackedExperts(*sizes, has_bias=True, placement=Placement(1, pools), weight_format=FORMATS[weights])


def fill(packed, case=CASE):
    for expert in range(case.experts):
        for name in case.weights:
            packed.store(expert, name, case.weights[name][expert])
            packed.store_bias(expert, name, case.biases[name][expert])
    return packed


def packs(folder, source="first", case=CASE, **options):
    """Whether the weights had to be packed. Either way, they must give the bits of a private layer."""
    filled = []
    steps = lambda: allocate(**options), lambda packed: filled.append(fill(packed, case))
    packed = map_or_pack(folder, "layer", source, *steps, "model")
    assert_same_bits(case.run(packed), case.run(fill(allocate(**options), case)))
    with open("/proc/self/maps") as mappings:
        assert str(folder) in mappings.read()
    return bool(filled)


def the_file(folder):
    (path,) = folder.glob("*.packed")
    return path


def test_each_format_and_pool_count_has_a_file_of_its_own_that_the_next_start_maps(tmp_path):
    layouts = [{"weights": name} for name in FORMATS] + [{"pools": 1}, {"pools": 3}]
    assert all(packs(tmp_path, **layout) for layout in layouts)
    assert not any(packs(tmp_path, **layout) for layout in layouts)


def test_other_weights_replace_the_file(tmp_path):
    assert packs(tmp_path)
    assert packs(tmp_path, "second", Case(has_bias=True, seed=1))
    assert the_file(tmp_path)


def test_a_file_for_another_layout_is_refused_even_under_the_right_name(tmp_path):
    packs(tmp_path / "right")
    packs(tmp_path / "wrong", pools=3)
    shutil.copy(the_file(tmp_path / "wrong"), the_file(tmp_path / "right"))
    assert packs(tmp_path / "right")


@pytest.mark.parametrize(("owner", "name"), [(_core, "PACKED_LAYOUT_VERSION"), (_packed_file, "_VERSION")])
def test_a_file_of_another_version_is_refused(owner, name, tmp_path, monkeypatch):
    packs(tmp_path)
    monkeypatch.setattr(owner, name, getattr(owner, name) + 1)
    assert packs(tmp_path)


def test_the_packed_bytes_change_only_with_their_version(request):
    """If this fails, raise kPackedLayoutVersion and put the new digest here: users' files have the old layout."""
    _core.force_isa("portable")
    request.addfinalizer(lambda: _core.force_isa(""))
    digests = []
    for name in FORMATS:
        packed = PackedExperts(1, 1000, 136, placement=Placement(1, 2), weight_format=FORMATS[name])
        for projection in packed.projections:
            values = (torch.arange(1000 * 136) * 7919 % 251 - 125) / 64
            packed.store(0, projection, values.view(packed.shape_of(projection)))
        # Without the zeros that fill a page, whose size varies.
        digests += [bytes(part).rstrip(b"\0").hex() for part in packed.core_store.segments()]
    assert (_core.PACKED_LAYOUT_VERSION, _packed_file.digest(digests)) == (3, "f0a4a56a4ce21869d47b74138253aa59")


@pytest.mark.parametrize("size", [0, 10, 40, SEGMENT_ALIGNMENT + 4096, -1])
def test_a_truncated_file_is_packed_again_with_a_warning(size, tmp_path, caplog):
    packs(tmp_path)
    path = the_file(tmp_path)
    os.truncate(path, size % path.stat().st_size)
    with caplog.at_level(logging.WARNING, "kt_kernel"):
        assert packs(tmp_path)
    assert str(path) in caplog.text
    assert not packs(tmp_path)


@pytest.mark.parametrize(
    "offset", [3, 17, 21, 30, 200, SEGMENT_ALIGNMENT + 5, 2 * SEGMENT_ALIGNMENT + 999, 3 * SEGMENT_ALIGNMENT + 2]
)
def test_one_wrong_bit_in_the_header_a_slice_or_the_biases_is_found(offset, tmp_path):
    packs(tmp_path)
    with the_file(tmp_path).open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    assert packs(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_writer_leaves_no_file_and_no_lock(tmp_path):
    if (child := os.fork()) == 0:
        try:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            map_or_pack(tmp_path, "layer", "first", allocate, fill, "model")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert [path.suffix for path in tmp_path.iterdir() if not path.name.startswith(".")] == [".lock"]
    assert packs(tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".packed"]


def test_an_incomplete_layer_or_a_full_disk_is_an_error_and_writes_nothing(tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match="never loaded"):
        map_or_pack(tmp_path, "layer", "first", allocate, lambda packed: None, "model")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r"GB is free.*packed_cache"):
        packs(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_store_into_a_mapped_layer_leaves_the_file_and_other_layers_alone(tmp_path):
    first, second = (map_or_pack(tmp_path, "layer", "first", allocate, fill, "model") for _ in range(2))
    first.store(0, "up", -CASE.weights["up"][0])
    assert torch.equal(first.unpack(0, "up"), -second.unpack(0, "up"))
    assert not packs(tmp_path)


def test_each_pools_segment_is_first_written_and_read_on_its_node(tmp_path, monkeypatch):
    pools = [{"nodes": [1]}, {"nodes": [0]}]
    machine = {"pins": True, "nodes": {0: [0, 1], 1: [2, 3]}, "pools": pools, "affinities": [[0], [2]]}
    thread, seen, packed = threading.local(), Counter(), fill(allocate())
    monkeypatch.setattr(_core, "describe_machine", lambda *_: machine)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: setattr(thread, "cpus", tuple(cpus)))
    monkeypatch.setattr(_packed_file, "_CHUNK", 1 << 16)
    _packed_file._Image(packed).checksum(lambda _, offset: seen.update([(offset // SEGMENT_ALIGNMENT, thread.cpus)]))
    assert {place for place in seen if place[0] < 3} == {(1, (2, 3)), (2, (0, 1))}


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


def test_a_second_load_reads_no_expert_and_a_rewritten_checkpoint_is_noticed(tmp_path, monkeypatch):
    folder, cache, read, names = write_tiny_checkpoint(tmp_path / "model"), tmp_path / "cache", StoredTensor.read, []
    expected = logits(kt_kernel.from_pretrained(folder))
    assert torch.equal(logits(kt_kernel.from_pretrained(folder, packed_cache=cache)), expected)
    monkeypatch.setattr(StoredTensor, "read", lambda self, *index: (names.append(self.name), read(self, *index))[1])
    assert torch.equal(logits(kt_kernel.from_pretrained(folder, packed_cache=cache)), expected)
    assert names
    assert not [name for name in names if ".experts." in name]

    # The same file, size and modification time.
    file, other = folder / "model.safetensors", write_tiny_checkpoint(tmp_path / "other", seed=1)
    before = file.stat()
    file.write_bytes((other / file.name).read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert torch.equal(
        logits(kt_kernel.from_pretrained(folder, packed_cache=cache)), logits(kt_kernel.from_pretrained(other))
    )
    assert len(list(cache.glob("*.packed"))) == 2


def test_a_model_in_memory_is_known_by_its_values(tmp_path):
    for seed, files in ((0, 2), (0, 2), (1, 4)):
        cached, private = (kt_kernel.offload_experts(tiny_model(seed=seed), packed_cache=c) for c in (tmp_path, False))
        assert torch.equal(logits(cached), logits(private))
        assert len(list(tmp_path.glob("*.packed"))) == files
