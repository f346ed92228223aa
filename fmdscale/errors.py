"""Expected failures. The command line prints these without a traceback."""

from collections.abc import Collection


class FmdscaleError(Exception):
    """The base class of every error that fmdscale raises on purpose. Its message gives the cause and the remedy.

    Example:
        >>> import fmdscale as fs
        >>> try:
        ...     fs.open_archive("missing.tif")
        ... except fs.FmdscaleError as error:
        ...     print("Could not open it:", "does not exist" in str(error))
        Could not open it: True
    """


class InputError(FmdscaleError, ValueError):
    """An argument or a source file cannot be used. It is also a `ValueError`.

    Example:
        >>> import fmdscale as fs
        >>> fs.simulate("nuclei", photons=-1)
        Traceback (most recent call last):
        fmdscale.errors.InputError: photons is -1, but must be at least 0.
    """


class StoreError(FmdscaleError):
    """An archive or other target is damaged, is unfinished, or holds something that must not be overwritten.

    Example:
        >>> import fmdscale as fs
        >>> fs.save_camera(fs.simulate_camera((32, 32), seed=1), "camera.tif")
        >>> fs.save_camera(fs.simulate_camera((32, 32), seed=2), "camera.tif")
        Traceback (most recent call last):
        fmdscale.errors.StoreError: ...camera.tif holds other maps. ...
    """


class StorageError(StoreError):
    """The disk or the server failed. The stored data may be intact."""


class AccessDenied(StorageError):
    """The server rejected the credentials, or they do not permit this request."""


class ShardError(StoreError):
    """A shard is missing, truncated, corrupt, or not the one that belongs there."""

    problem = ""


class ClusterError(FmdscaleError):
    """The dask cluster cannot be reached, or lacks something that the work needs, such as a GPU.

    Example:
        >>> import fmdscale as fs
        >>> with fs.gpu_cluster(gpus=[]):
        ...     pass
        Traceback (most recent call last):
        fmdscale.errors.ClusterError: PyTorch finds no GPU here.
    """


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Raise an `InputError` that lists the choices, unless ``value`` is one. ``what`` names the setting."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {what} {value!r}. Choose from: {', '.join(choices)}.")
