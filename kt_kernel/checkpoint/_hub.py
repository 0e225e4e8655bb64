"""The files of a model or an adapter, in a folder or on the Hugging Face Hub.

transformers' `cached_file` is not used, as it has no public way to tell an absent file from one that is out of reach.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, list_repo_files, try_to_load_from_cache

from kt_kernel.checkpoint._hub_names import origin_in_cache

Hub = dict[str, Any]  # Its keys are among these.
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

_COMMIT = re.compile("[0-9a-f]{40}")


class _OutOfReachError(OSError):
    """The cache lacks a file, and the Hub was not asked or gave no connection."""


def _is_offline(hub: Hub) -> bool:
    return bool(hub.get("local_files_only") or constants.HF_HUB_OFFLINE)


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


@contextmanager
def _explaining(repository: str, file: str, hub: Hub) -> Iterator[None]:
    log_in = "log in with `hf auth login`"
    try:
        yield
    except errors.HFValidationError:
        raise FileNotFoundError(f"there is no folder {repository}, and that is not a name on the Hub") from None
    except errors.GatedRepoError as error:
        raise PermissionError(f"{repository} is gated: accept its terms on the Hub, and {log_in}") from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(f"{repository} has no revision {hub.get('revision') or 'main'} on the Hub") from error
    except errors.LocalEntryNotFoundError as error:
        lacks = f"the cache lacks {file} of {repository}"
        if _is_offline(hub):
            raise _OutOfReachError(f"{lacks}, and in offline mode nothing is downloaded") from error
        # The client's exceptions belong to its HTTP library, which has changed from release to release.
        if type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout"):
            raise _OutOfReachError(f"{lacks}, and there is no connection to the Hub: {error.__cause__}") from error
        advice = "try again, or set HF_HUB_OFFLINE=1 to use the cache alone"
        raise OSError(f"{lacks}, and the request to the Hub failed ({error.__cause__}): {advice}") from error
    except Exception as error:
        if isinstance(error, errors.RepositoryNotFoundError) or _status(error) == 401:
            cause = f"there is no folder {repository}, and the Hub shows no repository of that name"
            raise FileNotFoundError(f"{cause}; if it is private, {log_in}") from error
        raise OSError(f"{file} of {repository} could not be downloaded: {error}") from error


def _download(repository: str, file: str, hub: Hub) -> Path | None:
    options = {name: value for name, value in hub.items() if value is not None and name != "subfolder"}
    is_pinned = _COMMIT.fullmatch(hub.get("revision") or "") and not hub.get("force_download")
    with _explaining(repository, file, hub):
        # The cache also records the files that a commit does not have.
        known = try_to_load_from_cache(repository, file, hub.get("cache_dir"), hub.get("revision"))
        is_known_absent = known is not None and not isinstance(known, str)
        if is_known_absent and is_pinned:
            return None
        try:
            return Path(hf_hub_download(repository, file, **options))
        except errors.LocalEntryNotFoundError as error:
            if not is_known_absent and _status(error.__cause__) != 404:  # A mirror may send a bare 404.
                raise
        except errors.EntryNotFoundError:
            pass
    return None


def fetch(name_or_folder: str, file: str, hub: Hub, needed: bool = False) -> Path | None:
    """The local path of one file of a folder or a Hub repository, or None if there is no such file.

    Without the Hub, the cached copy of a repository stands for all of it. A file that the copy lacks then counts as
    absent, unless it is `needed`, which makes that an error.
    """
    if unknown := sorted(hub.keys() - set(HUB_OPTIONS)):
        raise TypeError(f"these options are not supported with offloaded experts: {', '.join(unknown)}")
    file = os.path.join(hub.get("subfolder") or "", file)
    if os.path.isdir(name_or_folder):
        return path if (path := Path(name_or_folder, file)).is_file() else None
    if name_or_folder.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"there is no folder {name_or_folder}")
    try:
        return _download(name_or_folder, file, hub)
    except _OutOfReachError:
        if needed or not _has_cached_copy(name_or_folder, hub):
            raise
        return None


def _has_cached_copy(repository: str, hub: Hub) -> bool:
    folder = Path(hub.get("cache_dir") or constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    revision = hub.get("revision") or "main"
    return (folder / "refs" / revision).is_file() or (folder / "snapshots" / revision).is_dir()


def pinned(name: str, file: str, hub: Hub) -> Hub:
    """`hub`, with the commit at which `file` is found. The files of one load must not come from two commits."""
    if os.path.exists(name) or not (origin := origin_in_cache(fetch(name, file, hub) or "")):
        return hub
    return hub | {"revision": origin[1]}


def require_file(name: str, file: str, hub: Hub) -> Path:
    if (path := fetch(name, file, hub, needed=True)) is None:
        raise FileNotFoundError(f"{name} has no {file}{gguf_advice(name, hub)}")
    return path


def gguf_advice(name: str, hub: Hub) -> str:
    """An ending for a message about a missing file. It is empty unless the repository or folder holds GGUF files."""
    files: list[str] = []
    if os.path.isdir(name):
        files = os.listdir(name)
    elif not _is_offline(hub):
        with suppress(Exception):  # The message is right without it.
            files = list_repo_files(name, revision=hub.get("revision"), token=hub.get("token"))
    models = sorted(file for file in files if file.lower().endswith(".gguf") and "mmproj" not in file)
    example = next((file for file in models if "Q4_K_M" in file), next(iter(models), None))
    return f"; name one of its GGUF files, such as {name}/{example}" if example else ""
