"""Expected failures. The command line prints these without a traceback."""


class FmdscaleError(Exception):
    """The base of every error that fmdscale raises on purpose."""


class InputError(FmdscaleError, ValueError):
    """An argument or a source file cannot be used."""


class StoreError(FmdscaleError):
    """A store is damaged, unfinished, or holds something that must not be overwritten."""


class StorageError(StoreError):
    """The disk or the server failed, whatever the data."""


class AccessDenied(StorageError):
    """The server refused the credentials, or this use of them."""


class ShardError(StoreError):
    """A shard is missing, truncated, corrupt, or not the one that belongs there."""

    problem = ""


class ClusterError(FmdscaleError):
    """The cluster cannot be reached, or lacks what the work needs."""
