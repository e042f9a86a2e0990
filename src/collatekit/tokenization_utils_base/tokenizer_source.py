"""Where a tokenizer's files lie: in a folder, or on the hub. A file that could not be fetched is not a missing one."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import utils as hub

from ..errors import warn


@dataclass
class TokenizerSource:
    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | Path | None = None
    subfolder: str | None = None
    local_files_only: bool = False
    force_download: bool = False
    _cache_is_current: bool = field(default=False, init=False)

    def find(self, file: str) -> Path | None:
        """The file, or `None` if there is none. It is an error if it cannot be fetched."""
        file = self._within(file)
        if os.path.isdir(self.name):
            return path if (path := Path(self.name, file)).is_file() else None
        if self._cache_is_current and self._known_to_lack(file):
            return None  # A commit never gains a file, and asking a busy hub costs long retries.
        try:
            downloaded = huggingface_hub.hf_hub_download(
                self.name,
                file,
                revision=self.revision,
                token=self.token,
                cache_dir=self.cache_dir,
                local_files_only=self.local_files_only,
                force_download=self.force_download,
            )
        except hub.LocalEntryNotFoundError as error:  # The hub raises this for any failure if the cache lacks the file.
            cause = error.__cause__
            if self._offline or _status(cause) == 404 or self._known_to_lack(file):
                return None
            raise OSError(
                f"Could not fetch {file} of {self.name!r} from the hub: {cause}\nCheck the connection and your access, "
                "and try again. To load only what is cached, pass local_files_only=True."
            ) from cause
        except hub.EntryNotFoundError:
            return None
        except hub.HFValidationError as error:
            raise OSError(f"{self.name!r} is neither a folder nor the name of a model on the hub.") from error
        self._cache_is_current = not self.force_download  # that call also looked up the revision's commit
        return Path(downloaded)

    def find_all(self, folder: str, suffix: str, beside: Path) -> list[Path]:
        """The files of a folder that lies beside one that was found."""
        if not (os.path.isdir(self.name) or self._offline):
            path = self._within(folder)
            try:
                tree = [*huggingface_hub.list_repo_tree(self.name, path, revision=self.revision, token=self.token)]
            except Exception as error:  # The hub passes on the errors of its HTTP client, which differs by release.
                # Listings are never cached, so raising would stop a cached tokenizer whenever the hub is busy.
                if _status(error) != 404:
                    problem = f"Could not list {folder} of {self.name!r} on the hub: {error}"
                    warn(f"{problem}\nOnly its cached files are read.")
            else:
                names = [PurePosixPath(entry.path).name for entry in tree if entry.path.endswith(suffix)]
                return [file for name in names if (file := self.find(f"{folder}/{name}"))]
        return sorted((beside.parent / folder).glob(f"*{suffix}"))

    @property
    def _offline(self) -> bool:
        return bool(self.local_files_only or huggingface_hub.constants.HF_HUB_OFFLINE)

    def _within(self, name: str) -> str:
        return str(PurePosixPath(self.subfolder or "", name))

    def _known_to_lack(self, file: str) -> bool:
        """Whether the cache remembers a 404 for this revision."""
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, self.cache_dir, self.revision)
        return cached is huggingface_hub._CACHED_NO_EXIST


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
