"""`lightning-lm prune`."""

import os
import time
from pathlib import Path

from lightning_lm.cli.main import command_parser
from lightning_lm.errors import UserError


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.add_argument("dir", metavar="DIR", type=Path, help="a run, or a folder with any number of runs under it")
    parser.add_argument("--keep", metavar="N", type=int, required=True, help="how many of each run's newest to keep")
    parser.add_argument("--dry-run", action="store_true", help="list what would be deleted, and change nothing")
    options = parser.parse_args(arguments)
    if options.keep < 1:
        raise UserError(f"--keep {options.keep}: expected at least 1, since a run's newest checkpoint must stay.")
    if options.dir.is_symlink():
        raise UserError(
            f"DIR {str(options.dir)!r} is a link, and nothing is deleted through one. "
            f"Name the folder itself: {os.path.realpath(options.dir)}"
        )
    if not options.dir.is_dir():
        raise UserError(f"DIR {str(options.dir)!r} is no folder: expected a run, or a folder with runs under it.")
    _prune(options.dir, options.keep, options.dry_run)


def _prune(given: Path, keep: int, dry_run: bool) -> None:
    from lightning_lm.runs.checkpoints.inventory import Inventory
    from lightning_lm.runs.checkpoints.pruning import Policy, delete, linked_to
    from lightning_lm.runs.checkpoints.pruning_by_run import decide_folder

    root, policy, inventory = given.resolve(), Policy(keep_last=keep), Inventory()
    # First, since a link anywhere in the tree may lead to a checkpoint anywhere else.
    pinned = linked_to(Path(folder, name) for folder, folders, files in os.walk(root) for name in folders + files)
    freed: list[int] = []
    kept, failures = 0, []
    for folder, subfolders, _ in os.walk(root, onerror=lambda error: print(f"Warning: passed over: {error}")):
        found = inventory.of(Path(folder))
        recognised = {checkpoint.path.name for checkpoint in found if checkpoint.kind != "unknown"}
        subfolders[:] = sorted(name for name in subfolders if name not in recognised and ".ckpt.damaged" not in name)
        for checkpoint, stays, reason in decide_folder(found, policy, inventory.is_intact, time.time(), pinned):
            if not stays and not dry_run:
                try:
                    if not delete(checkpoint):
                        stays, reason = True, "changed while it was being pruned"
                except OSError as error:
                    stays, reason = True, f"could not be deleted: {error.strerror}"
                    failures.append(checkpoint.path)
            if stays:
                kept += 1
            else:
                freed.append(checkpoint.footprint.size)
            action = "keep" if stays else "would delete" if dry_run else "deleted"
            shown = given / checkpoint.path.relative_to(root)
            print(f"{action:<12} {_size(checkpoint.footprint.size):>9}  {shown}  ({reason})", flush=True)
    if not kept and not freed:
        print(f"No checkpoints under {given}.")
    elif dry_run:
        print(f"Would delete {len(freed)} ({_size(sum(freed))}) and keep {kept}. Nothing was changed.")
    else:
        print(f"Deleted {len(freed)} ({_size(sum(freed))}) and kept {kept}.")
    if failures:
        raise UserError(f"{len(failures)} could not be deleted, first {failures[0]}. Fix the permissions, and repeat.")


def _size(size: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
