"""The ``info`` command: a table of what a source holds."""

from fmdscale.cli.options import Reading
from fmdscale.cli.tables import TableFormat


def info(source: str, /, *, reading: Reading = Reading(), output: TableFormat = TableFormat()) -> None:
    """Show what an archive, a folder or a file holds. Reads no pixels.

    Args:
        source: An archive, a folder or one file; a path or a URL.
    """
    from fmdscale.datasets import contents_table, describe_groups, describe_layout

    groups = reading.open(source, masked=False)
    if output.is_text:
        print(*describe_groups(groups), *describe_layout(groups), "", sep="\n")
    output.show(contents_table(groups))
