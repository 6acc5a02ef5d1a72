"""CSV files as people save them: one sample a row. What could be read two ways is refused."""

from nnprec.io.table.values import read_table

__all__ = ["read_table"]
