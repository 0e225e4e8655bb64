"""An export replaces only an earlier export of ours. A slip of `--output` must not cost a model or an adapter."""

import os
import struct
from contextlib import suppress
from pathlib import Path

import gguf
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME

from kt_kernel.adapters._files import ADAPTER_FILES
from kt_kernel.checkpoint._shards import read_header

# In the metadata of an export's safetensors file, so that it goes when another program saves over that.
MARK = {"kt_moe_export": "1"}
_OF_A_MODEL = ("config.json", CONFIG_NAME, "*.safetensors", "*.bin", "*.pt", "*.pth", "*.index.json")


def _is_marked(file: Path) -> bool:
    with suppress(OSError, ValueError):
        return MARK.keys() <= read_header(file)[1].keys()
    return False


def require_replaceable_folder(folder: str | os.PathLike[str], is_save: bool = False) -> None:
    """A save replaces any adapter, as `save_pretrained` does."""
    found = {path.name for pattern in _OF_A_MODEL for path in Path(folder).glob(pattern)}
    if is_save:
        found = {name for name in found - {CONFIG_NAME} if not ADAPTER_FILES.fullmatch(name)}
    elif _is_marked(Path(folder, SAFETENSORS_WEIGHTS_NAME)):
        found -= {CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME}
    if found:
        cause = f"{folder} holds {min(found)}, which is not an earlier export's"
        raise FileExistsError(f"{cause}, so nothing is written there: choose another place")


def _is_gguf_export(file: Path) -> bool:
    """Ours have four keys, of which the last is an alpha of 0. llama.cpp's converter writes more, and a true alpha."""
    with file.open("rb") as stream:
        start = stream.read(512)
    alpha = gguf.Keys.Adapter.LORA_ALPHA.encode() + struct.pack("<If", gguf.GGUFValueType.FLOAT32, 0.0)
    return start.startswith(b"GGUF") and start[16:24] == struct.pack("<Q", 4) and alpha in start


def require_replaceable_file(file: str | os.PathLike[str]) -> None:
    if (file := Path(file)).is_dir():
        raise IsADirectoryError(f"{file} is a folder, and a GGUF adapter is one file")
    if file.exists() and not (file.is_file() and (not file.stat().st_size or _is_gguf_export(file))):
        raise FileExistsError(f"{file} exists and is not a GGUF adapter that kt-moe exported, so it is not replaced")
