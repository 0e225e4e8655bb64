"""The base of a run: where it is, and the proof that a resumed run has the one that it began with."""

from kt_kernel.base._checksums import checksums
from kt_kernel.checkpoint._hub import pinned
from kt_kernel.checkpoint._hub_names import gguf_by_name
from kt_kernel.checkpoint._open import open_checkpoint
from kt_kernel.train._folder import Run
from kt_kernel.train._ranks import from_first_rank


def locate_base(name: str, run: Run) -> str:
    """Keeps a base from the Hub on one commit from now on. Gives the path of a GGUF file, and otherwise `name`."""
    file, hub = gguf_by_name(name), {"revision": run.revision}
    run.revision = from_first_rank(lambda: (pinned(*file, hub) if file else open_checkpoint(name, hub).hub)["revision"])
    base = open_checkpoint(name, {"revision": run.revision})
    if run.digest is None and base.small_file("adapter_config.json"):
        raise ValueError(f"{name} holds an adapter, which would be left out: train on the result of kt-moe merge")
    return base.name


def identify_base(name: str, run: Run) -> tuple[dict[str, str], str | None]:
    """The checksums of its files, which are read whole, and its commit if it is from the Hub."""
    folder, names = open_checkpoint(name, {"revision": run.revision}).files()
    found = from_first_rank(lambda: checksums(folder, names))
    if run.model_files and (changed := sorted(found.items() ^ run.model_files.items())):
        cause = f"{folder / changed[0][0]} has changed since {run.folder} began"
        raise ValueError(f"{cause}: put the base model back as it was, or start a new run")
    return found, run.revision
