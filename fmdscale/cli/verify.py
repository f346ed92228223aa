"""The ``verify`` command: testing every checksum in an archive."""

from fmdscale.cli.display import say
from fmdscale.cli.options import Running
from fmdscale.cli.tables import TableFormat
from fmdscale.errors import StoreError


def verify(store: str, /, *, output: TableFormat = TableFormat(), running: Running = Running()) -> None:
    """Read every shard of a store, and list the missing and corrupt ones.

    Args:
        store: An archive or a result.
    """
    import pandas as pd

    from fmdscale.messages import plural
    from fmdscale.saving import verify as job

    with running.session():
        damage = job.verify(store)
    if damage or not output.is_text:
        output.show(pd.DataFrame(damage, columns=job.Damage._fields))
    if damage:
        raise StoreError(
            f"Found {plural(len(damage), 'damaged shard')}. "
            "Run the command that wrote the store again, which rewrites only the damaged ones."
        )
    say("Every shard is whole.")
