"""The dense layers, the embedding and the head of a quantised checkpoint keep its format."""

import copy
import os
import pickle
import shutil

import peft
import pytest
import torch
import transformers
from dense_support import BF16, TOKENS
from gguf_blocks import dequantise, random_rows
from hf_support import randomise_adapters, relative_error
from safetensors.torch import load_file
from tiny_gguf import HIDDEN, VOCABULARY, write_file, write_gguf
from tiny_models import tiny_model

import kt_kernel
from kt_kernel import _core
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.checkpoint.gguf._file import GgufFile
from kt_kernel.checkpoint.gguf._pieces import Piece
from kt_kernel.checkpoint.gguf._types import packed_format
from kt_kernel.checkpoint.gguf._views import GgufScheme, _view_of_pieces
from kt_kernel.config import LoadOptions
from kt_kernel.models import _dense_weights
from kt_kernel.models._experts import offloaded_modules
from kt_kernel.models._saving import skeleton_of
from kt_kernel.ops._store import PackedLinear
from kt_kernel.weights._dense import DenseWeight
from kt_kernel.weights._linear import packed_linear_of

TYPES = {"token_embd": "Q4_K", "output": "Q6_K", "attn_q": "Q5_K", "attn_k": "NVFP4", "attn_output": "Q8_0"}
BATCH = {"input_ids": TOKENS[:, :40], "labels": TOKENS[:, :40]}
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By whether the head is tied: a file, and the stock model that has its values."""
    folder, found = tmp_path_factory.mktemp("formats"), {}
    for tied in (False, True):
        path, edit = folder / f"{tied}.gguf", (lambda tensors: tensors.pop("output.weight")) if tied else None
        # Every token goes to all the experts, since rounding would change the choice of some.
        stock = write_gguf(path, 2 * [3 * ["Q4_0"]], {"qwen3moe.expert_used_count": 3}, edit, dense=TYPES, head_dim=32)
        for layer in stock.model.layers:
            layer.mlp.gate.top_k = 3
        if tied:
            stock.lm_head.weight = stock.model.embed_tokens.weight
        found[tied] = path, stock.bfloat16().float()
    return found


def load(path, **options):
    return kt_kernel.from_pretrained(path, threads=1, **options)


def kept(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {name.replace(".base_layer", "").split(".")[-2] for name, one in parameters if isinstance(one, DenseWeight)}


def with_lora(model, targets=("q_proj", "o_proj"), **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=[*targets], **settings))


def loss_and_gradients(model):
    (loss := model(**BATCH).loss).backward()
    return loss.detach(), torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


def decoded(model):
    """As an ordinary BF16 model."""
    for weight in model.parameters():
        if isinstance(weight, DenseWeight):
            weight.data = weight.clone()
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_a_gguf_model_trains_on_its_codes_as_stock_does_on_their_values(files, tied):
    path, stock = files[tied]
    model = load(path)
    assert all(torch.equal(model.get_parameter(name), one.bfloat16()) for name, one in stock.named_parameters())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert (packed_linear_of(model.model.embed_tokens.weight) is not None) == tied
    ours, theirs = with_lora(model), with_lora(copy.deepcopy(stock))
    randomise_adapters(ours)
    peft.set_peft_model_state_dict(theirs, peft.get_peft_model_state_dict(ours, save_embedding_layers=False))
    (loss, gradients), (wanted_loss, wanted) = loss_and_gradients(ours), loss_and_gradients(theirs)
    assert abs(loss - wanted_loss) < 0.005 * wanted_loss and relative_error(gradients, wanted) < 0.05
    assert relative_error(ours(**BATCH).logits, theirs(**BATCH).logits) < 0.03
    assert kept(model) == {"embed_tokens", "lm_head", "q_proj", "k_proj", "o_proj"}


@pytest.mark.filterwarnings("ignore:8-bit products lose")
@pytest.mark.parametrize(("tied", "option", "variable"), [(False, "int8", "auto"), (True, "auto", "int8")])
def test_8_bit_products_reach_the_layers_of_a_gguf_model_and_never_its_head(files, monkeypatch, tied, option, variable):
    _core.force_isa("")
    torch.manual_seed(0)
    x = torch.randn(20, HIDDEN, dtype=BF16, requires_grad=True)

    def both_ways(layer):
        y = layer(x)
        return y, *torch.autograd.grad(y, x, torch.arange(y.numel()).sin().view_as(y).to(y))

    monkeypatch.setenv("KT_PRODUCTS", "auto")
    exact = load(files[tied][0]).requires_grad_(False)
    head, wanted = both_ways(exact.lm_head), both_ways(exact.model.layers[0].self_attn.q_proj)
    monkeypatch.setenv("KT_PRODUCTS", variable)
    rounded = load(files[tied][0], products=option).requires_grad_(False)
    for model in (rounded, copy.deepcopy(rounded)):
        assert all(map(torch.equal, both_ways(model.lm_head), head))
        found = both_ways(model.model.layers[0].self_attn.q_proj)
        assert all(0.005 < relative_error(*pair) < 0.025 for pair in zip(found, wanted, strict=True))


def test_the_headers_give_the_memory_that_the_dense_weights_take(files):
    for (path, _), asked in zip(files.values(), ("auto", "int4"), strict=True):
        model = load(path, dense_weights=asked)
        counted = _dense_weights.dense_bytes(
            open_checkpoint(path), skeleton_of(model), LoadOptions(dense_weights=asked), BF16
        )
        dense = {name: one for name, one in model.named_parameters() if ".experts." not in name}
        assert counted.keys() == dense.keys()
        for name, weight in dense.items():
            held = (
                packed.nbytes
                if (packed := packed_linear_of(weight))
                else weight.nbytes * (type(weight) is not DenseWeight)
            )
            assert counted[name] <= held <= 1.2 * counted[name] + 4096
        assert packed_linear_of(model.get_parameter(QUERY)).weight_format.name == ("int5" if asked == "auto" else asked)


_ORDER = torch.randperm(128, generator=torch.Generator().manual_seed(0))
_SWAPPED = torch.arange(512).view(2, 2, 128).transpose(0, 1).flatten()


@pytest.mark.parametrize(
    ("pieces", "keeps_codes"),
    [
        ([Piece("a", _ORDER)], True),
        ([Piece("joined", _ORDER, first_row=32, joined_rows=192)], True),
        ([Piece("half", _ORDER[:64]), Piece("other_half", _ORDER[64:])], True),
        ([Piece("half", _ORDER[:64]), Piece("k_half", _ORDER[64:])], False),
        ([Piece("a", columns=_SWAPPED)], True),
        ([Piece("k", columns=_SWAPPED)], False),
    ],
)
def test_a_rearranged_tensor_keeps_its_codes_if_its_blocks_stay_whole(tmp_path, pieces, keeps_codes):
    shapes = {"a": 128, "joined": 192, "half": 64, "other_half": 64, "k": 128, "k_half": 64}
    kinds = {name: "Q4_K" if name.startswith("k") else "Q8_0" for name in shapes}
    data = {name: random_rows(kinds[name], rows, 512, 0.1, seed) for seed, (name, rows) in enumerate(shapes.items())}
    write_file(tmp_path / "a.gguf", {"general.architecture": "llama"}, {n: (data[n].numpy(), kinds[n]) for n in data})
    view = _view_of_pieces(GgufFile(tmp_path / "a.gguf"), "proj.weight", (128, 512), pieces)
    matrix = GgufScheme().matrix("weight", {"": view})
    assert bool(matrix and matrix.format_of(slice(None)).quantised) == keeps_codes
    if keeps_codes:
        packed = PackedLinear(128, 512, weight_format=matrix.format_of(slice(None)))
        matrix.storer(None, slice(None), packed, 0, "linear")()
        for piece in pieces:
            ours = packed.unpack(0, "linear")
            ours = ours[:, piece.columns] if piece.rows is None else ours[piece.rows]
            assert torch.equal(ours, dequantise(data[piece.name], "Q8_0")[piece.first_row :][: len(ours)].bfloat16())


def test_a_head_may_have_more_rows_than_any_other_matrix():
    rows = random_rows("Q8_0", 64, 64, 0.1).repeat(2100, 1)
    packed = PackedLinear(len(rows), 64, weight_format=packed_format("Q8_0"))
    packed.store_gguf(0, "linear", rows)
    assert torch.equal(packed.unpack(0, "linear")[-64:], dequantise(rows[:64], "Q8_0").bfloat16())


def test_the_embedding_outlasts_its_file_and_notices_a_write(files, tmp_path):
    path, stock = files[False]
    removed, written = (
        load(shutil.copy(path, tmp_path / name)).model.embed_tokens.requires_grad_(False) for name in "ab"
    )
    pickled = pickle.dumps(written)
    (tmp_path / "a").unlink()
    with open(tmp_path / "b", "r+b") as file:
        file.write(b"GGUF")
    os.utime(tmp_path / "b", (1, 1))
    for embedding in (removed, pickle.loads(pickled)):
        assert torch.equal(embedding(TOKENS), stock.model.embed_tokens(TOKENS).bfloat16())
        assert embedding(TOKENS[:, :0]).shape == (2, 0, HIDDEN)
    with pytest.raises(ValueError, match="/b has changed"):
        written(TOKENS)
    for wrong in (-1, VOCABULARY):
        with pytest.raises(IndexError, match=f"none for {wrong}"):
            removed(torch.tensor([5, wrong]))


@pytest.mark.parametrize("tied", [False, True])
def test_a_large_embedding_of_floats_stays_in_its_file_unless_it_is_the_head(tmp_path, monkeypatch, tied):
    tiny_model(tie_word_embeddings=tied).bfloat16().save_pretrained(tmp_path)
    wanted = load(tmp_path)(**BATCH).logits
    monkeypatch.setattr(_dense_weights, "_LEAST_BYTES_IN_FILE", 0)
    model = load(tmp_path).requires_grad_(False)
    model.save_pretrained(tmp_path)
    assert torch.equal(model(**BATCH).logits, wanted)
    assert kept(model) == (set() if tied else {"embed_tokens"})


@pytest.mark.parametrize("by_optimizer", [False, True])
def test_weights_that_require_a_gradient_are_decoded_and_get_it(files, by_optimizer):
    model, plain = load(files[True][0]), decoded(load(files[True][0]))
    for experts in (*offloaded_modules(model).values(), *offloaded_modules(plain).values()):
        experts.requires_grad_(False)
    model.model.layers[1].requires_grad_(False), plain.model.layers[1].requires_grad_(False)
    with torch.no_grad():
        model(**BATCH)
    query = model.get_parameter(QUERY)
    assert query.requires_grad and isinstance(query, DenseWeight)
    if by_optimizer:
        torch.optim.SGD(model.parameters())
        assert type(query) is torch.nn.Parameter
    found, wanted = loss_and_gradients(model)[1], loss_and_gradients(plain)[1]
    assert relative_error(found, wanted) < 0.05 and query.grad is not None
    assert model.lm_head.weight is model.model.embed_tokens.weight and kept(model) == {"q_proj", "k_proj", "o_proj"}


def _write_a_row(model):
    model.model.embed_tokens.weight.data[TOKENS[0, 3].item()] = 0.5


def _write_an_older_view(model):
    rows = model.get_parameter(QUERY).data.chunk(2)
    model.get_parameter(QUERY).data *= 2
    rows[1].T[::2].neg_()


def _merge(model, targets=("q_proj", "embed_tokens"), **settings):
    randomise_adapters(adapted := with_lora(model, targets, **settings))
    adapted.merge_and_unload()


CHANGES = {
    "row": _write_a_row,
    "view": _write_an_older_view,
    "resize": lambda model: model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False),
    "float": lambda model: model.float(),
    "merge": _merge,
    "dora": lambda model: _merge(model, ["o_proj"], use_dora=True),
    "pissa": lambda model: with_lora(model, ["o_proj"], init_lora_weights="pissa").unload(),
    "modules_to_save": lambda model: with_lora(model, modules_to_save=["lm_head"]).merge_and_unload(),
    "load_state_dict": lambda model: model.load_state_dict({QUERY: torch.ones(128, HIDDEN) / 99}, strict=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_has_the_effect_that_it_has_on_decoded_weights(files, change):
    model = load(files[change in ("row", "resize", "float")][0]).requires_grad_(False)
    plain, untouched = decoded(copy.deepcopy(model)), copy.deepcopy(model)
    for one in (model, plain):
        torch.manual_seed(0)
        CHANGES[change](one)
    for name, wanted in plain.named_parameters():
        assert ".experts." in name or torch.equal(model.get_parameter(name), wanted), name
    assert relative_error(model(**BATCH).logits, plain(**BATCH).logits) < 0.03
    assert packed_linear_of(untouched.get_parameter(QUERY)) and packed_linear_of(untouched.lm_head.weight)


def test_reading_saving_and_restoring_leave_the_codes_in_use(files, tmp_path):
    path, stock = files[True]
    model = load(path).requires_grad_(False)
    before, query = model(**BATCH).logits.clone(), packed_linear_of(model.get_parameter(QUERY))
    model.save_pretrained(tmp_path)
    assert not any("lm_head.weight" in load_file(file) for file in tmp_path.glob("*.safetensors"))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert all(torch.equal(saved.get_parameter(name), one.bfloat16()) for name, one in stock.named_parameters())
    model.load_state_dict(saved.state_dict())
    model.to("cpu").lm_head.to(BF16)
    for twin in (model, pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(**BATCH).logits, before) and packed_linear_of(twin.lm_head.weight)
    assert packed_linear_of(model.get_parameter(QUERY)) is query
    assert type(model.to("meta").lm_head.weight) is torch.nn.Parameter


@pytest.mark.slow
def test_a_layer_that_keeps_its_codes_compiles_whole(files):
    model = load(files[False][0]).requires_grad_(False)
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(9, HIDDEN, dtype=BF16, requires_grad=True)
    results = [one(x) for one in (torch.compile(layer, backend="aot_eager", fullgraph=True), layer)]
    assert torch.equal(*results) and torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results))
    whole = torch.compile(model, backend="aot_eager")
    assert relative_error(whole(TOKENS).logits, model(TOKENS).logits) < 0.03
    assert not any("_held" in vars(one) for one in model.parameters())


def test_an_automatic_device_map_without_a_gpu_keeps_the_formats(files, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert kept(load(files[False][0], device_map="auto")) == kept(load(files[False][0])) != set()


def test_a_save_that_has_no_room_to_decode_them_is_refused(files, tmp_path, monkeypatch):
    model = load(files[False][0])
    monkeypatch.setattr(_core, "available_memory", lambda: 1000)
    with pytest.raises(MemoryError, match=r"saving the dense layers needs .* kt-moe merge"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
