"""CSV files as people save them: one sample a row. What could be read two ways is refused."""

from nnprec.data.table.values import CsvTable, read_table

__all__ = ["CsvTable", "read_table"]
