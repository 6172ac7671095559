"""An audit's run folder, which a killed audit takes up again."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_lm.errors import UserError, require_known_format
from lightning_lm.files import partial_path, require_free_folder
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.lock import RunLock
from lightning_lm.settings import differences

AUDIT_FORMAT_VERSION = 1


class AuditFolder:
    """`run.json` has, as `audit`, the `inputs` that decide the result, and what the page says beside the numbers."""

    def __init__(self, path: Path) -> None:
        self.run = RunFolder(path)
        self._lock = RunLock(path)

    def require_usable(self) -> None:
        """Refuse a folder that is neither new nor empty, unless it holds an unfinished audit."""
        path = self.run.path
        record = self.run.record_so_far() if path.is_dir() else {}
        if record.get("stage") == "audit" and not record.get("finished"):
            require_known_format(path, record["audit"]["format_version"], AUDIT_FORMAT_VERSION)
        elif not path.is_dir() or not all(map(self._is_leftover, path.iterdir())):
            require_free_folder(path)

    def begin(self, config: Mapping[str, Any], inputs: Mapping[str, Any], **record: Any) -> None:
        """Take the folder. An unfinished audit in it must have had the same `inputs`."""
        self.run.path.mkdir(parents=True, exist_ok=True)
        if not self._lock.acquire():
            raise UserError(f"Another audit is running in {self.run.path}. Wait for it, or name another folder.")
        self.require_usable()
        if earlier := self.run.record_so_far():
            if changed := differences("", earlier["audit"]["inputs"], inputs):
                raise UserError(
                    f"{self.run.path} holds another unfinished audit: {'; '.join(changed)}. Repeat its command to go "
                    "on with it, or name another folder."
                )
        else:
            audit = {"format_version": AUDIT_FORMAT_VERSION, "inputs": inputs}
            self.run.update_record(id=secrets.token_hex(6), stage="audit", finished=False, audit=audit, **record)
        self.run.write_config(config)

    def progress_file(self, name: str) -> Path:
        return self.run.path / f"progress-{name}.jsonl"

    def finish(self, **details: Any) -> None:
        self.run.update_record(finished=True, audit=self.run.record()["audit"] | details)
        for name in ("data", "control"):
            self.progress_file(name).unlink(missing_ok=True)

    def release(self) -> None:
        self._lock.release()

    def _is_leftover(self, file: Path) -> bool:
        """Return whether a file is all that an audit leaves when it is killed before its record is written."""
        is_lock = file.name == self._lock.file.name and not file.stat().st_size
        return is_lock or file == partial_path(self.run.path / "run.json")
