"""CSV files as people save them: one sample a row. What could be read two ways is refused."""

from nnprec.data.table.values import Table, read_table

__all__ = ["Table", "read_table"]
