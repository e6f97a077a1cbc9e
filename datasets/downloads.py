"""Files that may not be redistributed. Each is downloaded once, cached, and verified by its SHA-256 hash."""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from taskzoo.datasets.errors import DataError

#: The environment variable that names a directory of local copies.
_DIRECTORY_VARIABLE = "TASKZOO_DATA"


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str

    @property
    def filename(self) -> str:
        return self.url.rpartition("/")[2]

    def read(self) -> bytes:
        """Return the file's content, from the directory TASKZOO_DATA if that is set, else from the cache or `url`."""
        directory = os.environ.get(_DIRECTORY_VARIABLE)
        if directory:
            return self._read_local_copy(Path(directory).expanduser() / self.filename)
        return self._fetch_with_cache()

    def _read_local_copy(self, path: Path) -> bytes:
        remedy = f"Save {self.url} there, or unset {_DIRECTORY_VARIABLE} to download it."
        try:
            content = path.read_bytes()
        except OSError as error:
            raise DataError(
                f"{_DIRECTORY_VARIABLE} is set, but {path} cannot be read ({error.strerror}). {remedy}"
            ) from error
        digest = hashlib.sha256(content).hexdigest()
        if digest != self.sha256:
            raise DataError(f"{path} is corrupt or modified: its SHA-256 is {digest}, not {self.sha256}. {remedy}")
        return content

    def _fetch_with_cache(self) -> bytes:
        import pooch

        def retrieve_file(directory: str | Path) -> bytes:
            path = pooch.retrieve(self.url, f"sha256:{self.sha256}", fname=self.filename, path=directory)
            return Path(path).read_bytes()

        cache_directory = Path(pooch.os_cache("taskzoo"))
        try:
            if (cache_directory / self.filename).exists() or _ensure_writable(cache_directory):
                return retrieve_file(cache_directory)
            with tempfile.TemporaryDirectory() as temporary_directory:
                return retrieve_file(temporary_directory)
        except (OSError, ValueError) as error:
            raise DataError(
                f"Could not download {self.url}: {error}\nRetry, or put {self.filename} in a directory "
                f"and set {_DIRECTORY_VARIABLE} to that directory."
            ) from error


def _ensure_writable(directory: Path) -> bool:
    """Create `directory` if necessary, and return whether it exists and is writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(directory, os.W_OK)
