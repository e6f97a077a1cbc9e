"""The netCDF container of a saved fit: groups for ArviZ, and one group that `tz.load` reads, under a checksum."""

import hashlib
import io
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from taskzoo.datasets import DataError
from taskzoo.inference.storage.codec import decode_value, encode_value

#: Increase this, and add a migration, when a key of the schema or the meaning of a stored value changes.
FORMAT_VERSION = 2
_VERSION_ATTRIBUTE = "taskzoo_format_version"
_GROUP = "taskzoo"


def write_file(path: Path, document: Any, arviz_groups: dict[str, xr.Dataset]) -> None:
    """Write `document`, which `encode_value` must accept, and `arviz_groups` to `path` in the current format."""
    manifest, block = encode_value(document)
    buffers: dict[str, Any] = {"manifest": manifest, "block": block}
    state = xr.Dataset({name: (f"{name}_byte", np.frombuffer(buffer, np.uint8)) for name, buffer in buffers.items()})
    groups = {
        "/": xr.Dataset(attrs={_VERSION_ATTRIBUTE: FORMAT_VERSION}),
        _GROUP: state.assign_attrs(sha256=_compute_checksum(state)),
    }
    groups |= {name: _to_netcdf_types(group) for name, group in arviz_groups.items()}
    # HDF5 does not recover from a failed write, so it writes to memory.
    write_atomically(path, xr.DataTree.from_dict(groups).to_netcdf(engine="h5netcdf"))


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to `path`. After any failure, `path` holds either its old content or all of the new."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {str(path.parent)!r} to write {path.name!r} in.")
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_file(path: Path) -> tuple[int, Any]:
    """Return the format version and the document of the file at `path`."""
    content = io.BytesIO(path.read_bytes())
    problem = f"{str(path)!r} is damaged, or is not a fit that taskzoo saved"
    try:
        with xr.open_dataset(content, engine="h5netcdf", decode_cf=False) as root:
            version = int(root.attrs[_VERSION_ATTRIBUTE])
        if version <= FORMAT_VERSION:
            state = xr.load_dataset(content, engine="h5netcdf", group=_GROUP, decode_cf=False)
            is_intact = state.attrs["sha256"] == _compute_checksum(state)
    except (OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise DataError(f"{problem}. Restore it from a copy, or fit again.") from error
    if version > FORMAT_VERSION:
        raise DataError(
            f"{str(path)!r} has format version {version}, and this taskzoo reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if not is_intact:
        raise DataError(f"{problem}: its checksum does not match. Restore it from a copy, or fit again.")
    return version, decode_value(state["manifest"].to_numpy().tobytes(), state["block"].to_numpy().data)


def _compute_checksum(state: xr.Dataset) -> str:
    digest = hashlib.sha256(state["manifest"].to_numpy().data)
    digest.update(state["block"].to_numpy().data)
    return digest.hexdigest()


def _to_netcdf_types(group: xr.Dataset) -> xr.Dataset:
    """Return `group` with text for labels that netCDF has no type for, and no slash, which starts a group, in names."""

    def convert_variable(variable: xr.Variable) -> xr.Variable:
        if variable.dtype.kind in "biufmM" and isinstance(variable.dtype, np.dtype):
            return variable
        return xr.Variable(variable.dims, np.array([str(label) for label in variable.to_numpy()], dtype=str))

    variables = group.variables.items()
    return xr.Dataset({str(name).replace("/", "_"): convert_variable(variable) for name, variable in variables})
